"""Data parallelism on two CPU ranks, against stock's DistributedDataParallel."""

import subprocess
import sys
from pathlib import Path

from tests.hf_ext.two_ranks import CASES


def test_two_ranks_give_stocks_losses_and_weights(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launch, "--nproc-per-node", "2", "-m", "tests.hf_ext.two_ranks", str(tmp_path)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    assert all(result.stdout.count(f"{name} agrees") == 2 for name in CASES)
    assert "lsaccel leaves" not in result.stderr
