"""FusedAdafactor against transformers' Adafactor."""

import copy

import pytest
import torch
from torch import nn
from transformers.optimization import Adafactor

from lsaccel.optim import FusedAdafactor
from tests.optim.test_fused_adam import give_gradients, train
from tests.support.backends import assert_close

SHAPES = [(), (3,), (131, 259), (256, 512), (1025,), (2, 3, 4, 5)]
FIXED_RATE = {"lr": 0.1, "relative_step": False, "scale_parameter": False}


def make(device, dtype=torch.float32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in SHAPES]


def state_of(optimizer):
    state = optimizer.state_dict()["state"]
    assert all(type(entry["step"]) is int for entry in state.values())
    return [{name: torch.as_tensor(state[key][name]) for name in sorted(state[key])} for key in sorted(state)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"warmup_init": True, "eps": (0.1, 1e4)},
        FIXED_RATE | {"weight_decay": 0.3},
        FIXED_RATE | {"beta1": 0.6, "clip_threshold": 0.5, "decay_rate": -0.3, "scale_parameter": True},
    ],
)
def test_matches_transformers_with_clipping_and_missing_gradients(device, options):
    start, ours, theirs = make(device), make(device), make(device)
    fused, stock = FusedAdafactor(ours, **options, max_grad_norm=100.0), Adafactor(theirs, **options)
    for step in range(5):
        for parameters in (ours, theirs):
            give_gradients(parameters, step, scale=3.0 ** (step % 3 - 2))
            parameters[3].grad[7] = 0.0
            parameters[step].grad = None
        nn.utils.clip_grad_norm_(theirs, 100.0)
        fused.step()
        stock.step()
    assert_close(*([now - before for now, before in zip(each, start, strict=True)] for each in (ours, theirs)), 1e-4)
    assert [list(entry) for entry in state_of(fused)] == [list(entry) for entry in state_of(stock)]
    assert_close(state_of(fused), state_of(stock), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [1, -1], ids=["to-stock", "from-stock"])
def test_state_moves_to_and_from_transformers(device, dtype, order):
    expected, parameters = make(device, dtype), make(device, dtype)
    train(Adafactor(expected, **FIXED_RATE), expected, range(4))
    before, after = (FusedAdafactor(parameters, **FIXED_RATE), Adafactor(parameters, **FIXED_RATE))[::order]
    train(before, parameters, range(2))
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    assert_close(train(after, parameters, range(2, 4)), expected)


def test_a_gradient_that_is_not_finite_changes_nothing(device):
    parameters = make(device)
    train(optimizer := FusedAdafactor(parameters, max_grad_norm=1.0), parameters, [0])
    before = copy.deepcopy((parameters, state_of(optimizer)))
    parameters[1].grad[0] = torch.inf
    optimizer.step()
    assert_close((parameters, state_of(optimizer)), before, 0)


@pytest.mark.parametrize("options", [{"lr": 0.1}, {"relative_step": False}, FIXED_RATE | {"warmup_init": True}])
def test_contradictions_are_refused(options):
    with pytest.raises(ValueError, match="relative_step"):
        FusedAdafactor(make("cpu"), **options)
