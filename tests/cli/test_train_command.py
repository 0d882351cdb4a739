"""`lsaccel train` is fairseq-train with the plug-in, beside the user's own --user-dir."""

import re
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
    # Unbuffered workers write a text and its line end apart, so two texts can share a line.
    return set(re.findall(rf"process (\d+) fused={fused}", result.stderr))


def test_it_fuses_a_stock_command_line_and_keeps_the_losses(arguments):
    stock, ours = run("train", *arguments), run("lsaccel", "train", *arguments)
    assert processes(stock, fused=False)
    assert processes(ours, fused=True)
    assert len(ours.losses) == 3
    assert ours.losses == pytest.approx(stock.losses, abs=1.1e-3)


def spawn_two_workers(*arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    return run(
        *("lsaccel", "train", *arguments, "--cpu", "--distributed-world-size", 2, "--distributed-rank", 0),
        *("--distributed-init-method", address, "--distributed-backend", "gloo", "--ddp-backend", "legacy_ddp"),
        prelude="import torch; torch.cuda.device_count = lambda: 2",  # fairseq spawns a worker for each GPU
        env={"GLOO_SOCKET_IFNAME": "lo"},
        **options,
    )


def test_spawned_workers_have_the_plug_in(arguments):
    result = spawn_two_workers(*arguments)
    assert len(processes(result, fused=True)) == 2
    assert not processes(result, fused=False)
    assert result.stdout.count("| train_inner |") == 3


def test_fp16_without_a_gpu_is_warned_of(arguments):
    assert "--fp16 is many times slower" in run("lsaccel", "train", *arguments, "--fp16", "--max-update", 1).stdout


def test_fairseqs_own_help_lists_the_fused_names():
    assert "ls_adam" in run("lsaccel", "train", "data", "--help").stdout


def assert_reported(result, message, status=1):
    assert result.returncode == status
    assert re.search(f"^lsaccel train: error: .*{message}", result.stderr, re.MULTILINE), result.stderr
    assert "Traceback" not in result.output


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--frobnicate", 2, "--frobnicate"),
        ("--user-dir absent", 1, "absent"),
        ("--max-tokens 5", 1, "should not exceed max_tokens=5"),
        ("--encoder-attention-heads 5", 1, "divisible by num_heads"),
        ("--max-source-positions 5", 1, "--skip-invalid-size-inputs-valid-test"),
        ("--lr-scheduler polynomial_decay", 1, "--total-num-update is required"),
        ("--adam-betas 0.9", 1, "--adam-betas takes two numbers"),
        ("--eval-bleu --eval-bleu-args beam", 1, "--eval-bleu-args is not valid JSON"),
        ("--best-checkpoint-metric bleu", 1, "needs --eval-bleu"),
    ],
)
def test_mistakes_exit_non_zero_without_a_traceback(arguments, flags, status, message):
    assert_reported(run("lsaccel", "train", *arguments, *flags.split(), check=False), message, status)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name a data folder"),
        ("--task language_modeling", "--arch is required"),
        ("--arch transformer", "--optimizer is required"),
        ("--arch transformer --optimizer adam", "--max-tokens or --batch-size"),
        ("--arch transformer --optimizer adam --max-tokens 99", "data folder has no train"),
    ],
)
def test_each_thing_that_is_missing_is_named(tmp_path, flags, message):
    assert_reported(run("lsaccel", "train", tmp_path, *flags.split(), check=False), message)


def test_a_spawned_worker_reports_a_mistake_without_a_traceback(arguments):
    assert_reported(spawn_two_workers(*arguments, "--encoder-attention-heads", 5, check=False), "divisible")


@pytest.mark.parametrize(
    "bug",
    [
        "TranslationTask.build_model = lambda *args: MultiheadAttention(5, 2)",  # an assertion below one's own code
        "TranslationTask.load_dictionary = lambda *args: None",  # an accident inside fairseq
    ],
)
def test_a_bug_keeps_its_traceback(arguments, bug):
    imports = "from fairseq.tasks.translation import TranslationTask; from fairseq.modules import MultiheadAttention"
    result = run("lsaccel", "train", *arguments, prelude=f"{imports}; {bug}", check=False)
    assert result.returncode == 1 and "Traceback" in result.stderr
