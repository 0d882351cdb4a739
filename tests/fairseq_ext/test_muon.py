"""`--optimizer muon` in fairseq's own commands."""

import pytest
import torch

from lsaccel.optim import FusedMuon
from tests.fairseq_ext.optimizer_runs import FP16, LSACCEL, STEADY, drift, last, weights
from tests.support.fairseq_runs import generate, load_checkpoint, run, train

MUON = (*LSACCEL, "--optimizer", "muon", "--weight-decay", 0.1, "--clip-norm", 1, *STEADY)
SCHEDULE = ("--lr-scheduler", "polynomial_decay", "--warmup-updates", 2, "--total-num-update", 6)

# The trainer's own model and gradients, updated by the optimizer for plain PyTorch.
IN_PLAIN_PYTORCH = f"""
from fairseq import optim, trainer
from {FusedMuon.__module__} import FusedMuon

def build(self):
    self._optimizer = optim.FairseqOptimizer(None)
    self._optimizer._optimizer = FusedMuon(self.model, 0.002, eps=1e-12)
    self._lr_scheduler = optim.lr_scheduler.build_lr_scheduler(self.cfg.lr_scheduler, self._optimizer)
    self._lr_scheduler.step_update(0)

trainer.Trainer._build_optimizer = build
"""


def matrices(path):
    model = load_checkpoint(path)["model"]
    return torch.cat(
        [model[name].flatten() for name in model if name.endswith(("proj.weight", "1.weight", "2.weight"))]
    )


@pytest.fixture(scope="module")
def start(corpus, tmp_path_factory):
    train(corpus, folder := tmp_path_factory.mktemp("start"), *MUON, "--max-update", 1, "--lr", 0)
    return last(folder)


def test_it_makes_the_updates_of_fused_muon(corpus, start, tmp_path):
    train(corpus, tmp_path / "fused", *MUON, *SCHEDULE, "--adam-eps", 1e-12)
    train(corpus, tmp_path / "plain", "--clip-norm", 1, *SCHEDULE, prelude=IN_PLAIN_PYTORCH)
    fused, plain = (matrices(last(tmp_path / name)) - matrices(start) for name in ("fused", "plain"))
    assert (fused - plain).norm() < 0.01 * plain.norm()
    state = load_checkpoint(last(tmp_path / "fused"))["last_optimizer_state"]
    names = zip(state["lsaccel"]["parameters"], state["state"].values(), strict=True)
    taken = [name for name, entry in names if "momentum_buffer" in entry]
    assert len(taken) == 2 * 6 + 2 * 10 and all(".layers." in name for name in taken)


def test_resuming_in_fp16_is_exact_and_stock_translates(corpus, tmp_path):
    flags = (*MUON, *SCHEDULE, *FP16, "--dropout", 0.1, "--update-freq", 2)
    train(corpus, tmp_path / "whole", *flags)
    for updates in (2, 4):
        train(corpus, tmp_path / "parts", *flags, "--max-update", updates)
    assert torch.equal(weights(last(tmp_path / "parts")), weights(last(tmp_path / "whole")))
    run("lsaccel", "export", last(tmp_path / "parts"), tmp_path / "stock.pt")
    assert "last_optimizer_state" not in load_checkpoint(tmp_path / "stock.pt")
    assert len(generate(corpus, last(tmp_path / "parts"), "--beam", 1).hypotheses) == 8
    refused = train(corpus, tmp_path / "parts", *LSACCEL, *FP16, check=False)
    assert refused.returncode and "--optimizer muon" in refused.output and "--reset-optimizer" in refused.output


def test_two_ranks_equal_one_that_accumulates(corpus, start, tmp_path):
    train(corpus, tmp_path / "one", *MUON, "--max-update", 2, "--update-freq", 2)
    train(corpus, tmp_path / "two", *MUON, "--max-update", 2, ranks=2)
    assert drift(last(tmp_path / "two"), last(tmp_path / "one"), start) < 1e-3


@pytest.mark.parametrize("flags", [("--memory-efficient-fp16",), ("--muon-iterations", 0)])
def test_what_it_cannot_do_is_refused_by_name(corpus, tmp_path, flags):
    refused = train(corpus, tmp_path, *MUON, *flags, check=False)
    assert refused.returncode and "UserError" in refused.stderr and flags[0] in refused.stderr.splitlines()[-1]
