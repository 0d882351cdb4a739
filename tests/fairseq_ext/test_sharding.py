"""`--zero-sharding os` on ranks that meet on loopback."""

import functools
import shutil

import pytest
import torch

from tests.fairseq_ext.optimizer_runs import FP16, STEADY, last
from tests.fairseq_ext.trainer_runs import (
    DEVICES,
    LSACCEL,
    STAND_IN_GRAPHS,
    assert_same_logs,
    distance,
    notes,
    script,
    weights,
)
from tests.support.fairseq_runs import load_checkpoint, train

# An epoch has seven batches, so it ends on dummy ones for two ranks and for three.
RECIPE = ("--max-update", 5, "--clip-norm", 1, "--weight-decay", 0.1, "--share-decoder-input-output-embed", *STEADY)
SHARDED = (*LSACCEL, "--zero-sharding", "os")
WATCH = """
    @around(Trainer, "set_num_updates")
    def _(advance, trainer, count):
        entries = trainer.optimizer._flat.entries
        note("share", sum(p.numel() for p in entries if "exp_avg" in entries[p]) / sum(p.numel() for p in entries))
        note("replayed", capturer.replays > 0 and trainer.whole_step() is not None)
        note("sum", sum(float(p.double().sum()) for p in entries))
        advance(trainer, count)
"""
OVERFLOW = """
    from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer
    passes = []

    @around(FusedOptimizer, "backward")
    def _(backward, optimizer, loss):
        passes.append(1)
        backward(optimizer, loss * (1e30 if RANK == 1 and len(passes) == 2 else 1))
"""
KILL = """
    @around(Trainer, "set_num_updates")
    def _(advance, trainer, count):
        if count == 3 and RANK == 1:
            os.kill(os.getpid(), 9)
        advance(trainer, count)
"""


def test_three_ranks_each_hold_a_third_and_train_as_stocks_do(corpus, tmp_path):
    stock = train(corpus, tmp_path / "stock", *RECIPE, ranks=3)
    run = train(corpus, tmp_path / "own", *SHARDED, *RECIPE, ranks=3, prelude=script(STAND_IN_GRAPHS, WATCH))
    assert notes(run, "replayed")[-1]
    assert [notes(rank, "share")[-1] for rank in run.ranks] == pytest.approx([1 / 3] * 3, abs=0.01)
    assert notes(run.ranks[0], "sum") == notes(run.ranks[1], "sum") == notes(run.ranks[2], "sum")
    assert_same_logs(run, stock)
    assert distance(weights(tmp_path / "own"), weights(tmp_path / "stock")) < 1e-4


@pytest.mark.parametrize("gpu", DEVICES)
def test_through_an_overflow_a_kill_and_a_resume_with_or_without_the_flag(corpus, tmp_path, gpu):
    on_two_ranks = functools.partial(train, corpus, ranks=2, gpu=gpu)
    recipe = (*RECIPE, *FP16, "--dropout", 0.1, "--save-interval-updates", 2, "--disable-validation")
    whole = on_two_ranks(tmp_path / "whole", *LSACCEL, *recipe, prelude=script(OVERFLOW))
    killed = on_two_ranks(tmp_path / "with", *SHARDED, *recipe, prelude=script(OVERFLOW, KILL), check=False)
    assert killed.returncode and all("overflow detected" in run.output for run in (whole, killed))
    shutil.copytree(tmp_path / "with", tmp_path / "without")
    (tmp_path / "unsharded").mkdir()
    shutil.copy(next((tmp_path / "whole").glob("checkpoint_*_2.pt")), last(tmp_path / "unsharded"))
    expected = load_checkpoint(last(tmp_path / "whole"))
    for folder, flags in (("with", SHARDED), ("without", LSACCEL), ("unsharded", SHARDED)):
        assert len(on_two_ranks(tmp_path / folder, *flags, *recipe).updates) == 3
        saved = load_checkpoint(last(tmp_path / folder))
        for part in (
            lambda c: c["last_optimizer_state"]["state"],
            lambda c: c["last_optimizer_state"]["lsaccel"]["masters"],
        ):
            torch.testing.assert_close(part(saved), part(expected), rtol=0, atol=0)


def test_a_failure_on_one_rank_ends_the_run(corpus, tmp_path):
    fail = OVERFLOW.replace("(1e30 if", "(1 / 0 if")
    run = train(corpus, tmp_path, *SHARDED, ranks=2, prelude=script(fail), check=False, timeout=120)
    assert "ZeroDivisionError" in run.ranks[1].stderr.splitlines()[-1]


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_other_optimizers_are_refused_by_name(corpus, tmp_path, optimizer):
    run = train(corpus, tmp_path, *SHARDED, "--optimizer", optimizer, check=False)
    assert run.returncode and all(flag in run.stderr.splitlines()[-1] for flag in (optimizer, "--zero-sharding"))
