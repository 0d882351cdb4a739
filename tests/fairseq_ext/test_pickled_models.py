"""A whole model, criterion and optimizer that release 867e250 pickled, when their classes had other homes."""

from pathlib import Path

import pytest

from tests.support.fairseq_runs import run_python

PICKLED = Path(__file__).parent / "checkpoints" / "pickled_by_867e250.pt"
CODE = """
import sys, torch
saved = torch.load(sys.argv[1], weights_only=False)
model, criterion, sample = saved["model"], saved["criterion"], saved["sample"]
assert criterion.training_step(model) is not None and type(saved["optimizer"]).__name__ == "LSAdam"
whole = criterion(model, sample)[0]
staged = criterion.stock.forward(criterion, model, sample)[0]
(whole + staged).backward()
assert all(parameter.grad is not None for parameter in model.parameters())
print(saved["loss"], whole.item(), staged.item())
"""


def test_it_loads_in_a_new_process_and_gives_the_same_loss_on_both_paths():
    saved, *found = map(float, run_python(CODE, PICKLED).stdout.split()[-3:])
    assert found == pytest.approx([saved] * 2, rel=1e-6)
