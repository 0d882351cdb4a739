"""Several CPU ranks against stock: DistributedDataParallel, FSDP2 and DeepSpeed."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.hf_ext import sharded_loop, sharded_trainers, two_ranks


def launch(script, ranks, cases, *arguments):
    """Returns the warnings."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", str(ranks), "-m", script.__name__, *map(str, arguments)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    assert all(result.stdout.count(f"{name} agrees") == ranks for name in cases)
    return {line for line in result.stderr.splitlines() if "lsaccel leaves" in line}


def test_two_ranks_give_stocks_losses_and_weights(tmp_path):
    assert not launch(two_ranks, 2, two_ranks.CASES, tmp_path)


def test_three_ranks_under_fully_shard_give_stocks_losses_and_weights():
    warnings = launch(sharded_loop, 3, sharded_loop.CASES)
    assert all("a gap inside a sentence" in each or "generate" in each for each in warnings)


@pytest.mark.parametrize("engine", sharded_trainers.CASES)
def test_the_trainer_keeps_its_fused_layers_and_stocks_checkpoints_when_it_shards(engine, tmp_path):
    assert not launch(sharded_trainers, 2, sharded_trainers.CASES[engine], engine, tmp_path)
