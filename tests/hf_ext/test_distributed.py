"""Several CPU ranks against stock: DistributedDataParallel, FSDP2 and DeepSpeed."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests.hf_ext import sharded_loop, sharded_trainers, two_ranks
from tests.hf_ext.models import build


def launch(script, ranks, cases, *arguments, on_gpu=False):
    """Returns the warnings."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", str(ranks), "-m", script.__name__, *map(str, arguments)]
    place = {"cwd": Path(__file__).parents[2], "env": os.environ | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})}
    result = subprocess.run(command, **place, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    assert all(result.stdout.count(f"{name} agrees") == ranks for name in cases)
    return {line for line in result.stderr.splitlines() if "lsaccel leaves" in line}


def test_two_ranks_give_stocks_losses_and_weights(tmp_path):
    assert not launch(two_ranks, 2, two_ranks.CASES, tmp_path)


def test_three_ranks_under_fully_shard_give_stocks_losses_and_weights():
    warnings = launch(sharded_loop, 3, sharded_loop.CASES)
    assert all("a gap inside a sentence" in each or "generate" in each for each in warnings)


def test_the_trainer_under_fsdp_gives_stocks_run_and_resumes_on_other_ranks(tmp_path):
    cases = sharded_trainers.CASES["fsdp"]
    assert not launch(sharded_trainers, 2, cases, "fsdp", tmp_path)
    own, stock = (
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "full" / writer / "checkpoint-10").state_dict()
        for writer in ("own", "stock")
    )
    torch.testing.assert_close(own, stock, rtol=0, atol=1e-4)
    assert not torch.equal(own["lm_head.weight"], build("mbart").lm_head.weight)
    (tmp_path / "filled").touch()
    assert not launch(sharded_trainers, 3, cases, "fsdp", tmp_path)


@pytest.mark.parametrize(
    ("ranks", "on_gpu"),
    [
        pytest.param(2, False, id="cpu"),
        pytest.param(1, True, id="nccl", marks=pytest.mark.gpu),
        pytest.param(2, True, id="shared card", marks=pytest.mark.gpu),
    ],
)
def test_the_trainer_under_deepspeed_gives_stocks_run(ranks, on_gpu, tmp_path, monkeypatch):
    folder = Path(sys.prefix, "deepspeed")
    if not folder.is_dir() and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed, which `make test` installs")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    cases = sharded_trainers.CASES["deepspeed"]
    assert not launch(sharded_trainers, ranks, cases, "deepspeed", tmp_path, on_gpu=on_gpu)


@pytest.mark.gpu
def test_two_ranks_that_share_a_card_under_fully_shard_give_stocks_losses_and_weights():
    warnings = launch(sharded_loop, 2, sharded_loop.CASES, on_gpu=True)
    assert all("a gap inside a sentence" in each or "generate" in each for each in warnings)


@pytest.mark.gpu
def test_the_trainer_under_fsdp_over_nccl_gives_stocks_run(tmp_path):
    assert not launch(sharded_trainers, 1, sharded_trainers.CASES["fsdp"], "fsdp", tmp_path, on_gpu=True)
