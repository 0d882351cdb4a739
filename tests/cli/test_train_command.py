"""`lsaccel train` is fairseq-train with the plug-in, beside the user's own --user-dir."""

import socket

import pytest

from tests.support.fairseq_runs import JSON_LOG, TINY_MODEL, TINY_RECIPE, run

USER_CODE = """
import os, sys
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

@register_task("my_task", dataclass=TranslationConfig)
class MyTask(TranslationTask):
    def begin_epoch(self, epoch, model):
        fused = any(type(module).__module__.startswith("lsaccel.") for module in model.modules())
        print(f"process {os.getpid()} fused={fused}", file=sys.stderr, flush=True)
"""


@pytest.fixture
def arguments(corpus, tmp_path):
    (tmp_path / "my_code").mkdir()
    (tmp_path / "my_code/__init__.py").write_text(USER_CODE)
    recipe = ("--arch", "transformer", "--criterion", "label_smoothed_cross_entropy", "--dropout", 0, "--no-save")
    own = ("--user-dir", tmp_path / "my_code", "--task", "my_task")
    return (corpus, *own, *recipe, *TINY_MODEL, *TINY_RECIPE, *JSON_LOG, "--max-update", 3)


def processes(result, fused):
    return {line for line in result.stderr.splitlines() if line.endswith(f"fused={fused}")}


def test_it_fuses_a_stock_command_line_and_keeps_the_losses(arguments):
    stock, ours = run("train", *arguments), run("lsaccel", "train", *arguments)
    assert processes(stock, fused=False)
    assert processes(ours, fused=True)
    assert len(ours.losses) == 3
    assert ours.losses == pytest.approx(stock.losses, abs=1.1e-3)


def test_spawned_workers_have_the_plug_in(arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    result = run(
        *("lsaccel", "train", *arguments, "--cpu", "--distributed-world-size", 2, "--distributed-rank", 0),
        *("--distributed-init-method", address, "--distributed-backend", "gloo", "--ddp-backend", "legacy_ddp"),
        prelude="import torch; torch.cuda.device_count = lambda: 2",  # fairseq spawns a worker for each GPU
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert len(processes(result, fused=True)) == 2
    assert not processes(result, fused=False)
    assert result.stdout.count("| train_inner |") == 3


def test_fairseqs_own_help_lists_the_fused_names():
    assert "ls_adam" in run("lsaccel", "train", "data", "--help").stdout


@pytest.mark.parametrize(("flags", "status"), [(["--frobnicate"], 2), (["--user-dir", "absent"], 1)])
def test_mistakes_exit_non_zero_without_a_traceback(arguments, flags, status):
    result = run("lsaccel", "train", *arguments, *flags, check=False)
    assert result.returncode == status
    assert flags[-1] in result.stderr
    assert "Traceback" not in result.stderr
