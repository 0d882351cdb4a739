"""Adafactor's kernels against their references. tests/optim/test_fused_adafactor.py checks the references."""

import math

import pytest
import torch

from lsaccel.ops.adafactor import Factored, Options, Placed, Tables, adafactor_update, lay_out
from lsaccel.ops.adam import Settings, adam_coefficients
from tests.support.backends import compare_with_reference

SHAPES = [(130, 264), (7, 8), (129, 257), (), (300,), (0, 4), (2, 3, 5), (1, 8)]
CASES = {
    torch.float32: Options(relative_step=False, scale_parameter=False, clip_threshold=0.5),
    torch.float16: Options(least_scale=30.0),
    torch.bfloat16: Options(epsilon=0.5, least_scale=1e5, warmup_init=True),
}


@pytest.mark.parametrize("dtype", CASES)
def test_kernels_match_references_and_leave_the_rest_alone(kernel_backend, dtype):
    torch.manual_seed(0)
    placed, size = [], 0
    for shape in SHAPES:
        placed.append(Placed(shape, 1, size, size + 8))
        size += math.prod(shape)
    tables, bounds = lay_out(placed)
    momenta = None if dtype == torch.float16 else torch.randn(size + 8)
    state = Factored(torch.randn(size).to(dtype), torch.rand(bounds[-1]), torch.zeros(len(SHAPES)), momenta)
    settings = [Settings(0.0, 0.0, 0.0), Settings(0.5, 0.7, 0.0, weight_decay=0.3, gradient_scale=3.0)]
    groups = torch.tensor([1, -1, 1, 1, 1, 1, 1, 1], dtype=torch.int32)

    def update(backend, settings, steps, groups, *rest):
        coefficients, steps = adam_coefficients(backend, settings, steps, groups=groups)
        return adafactor_update(backend, coefficients, settings, steps, *rest, CASES[dtype])

    given = torch.tensor(settings, dtype=torch.float64), torch.arange(8), groups, Tables(*map(torch.from_numpy, tables))
    after = compare_with_reference(kernel_backend, update, *given, torch.randn(size).to(dtype), state)
    left_out = slice(placed[1].start, placed[2].start)
    assert torch.equal(after.weights[left_out], state.weights[left_out])
    assert (after.weights != state.weights).float().mean() > 0.9
