"""Muon's kernels against their references. tests/optim/test_fused_muon.py checks the references."""

import pytest
import torch

from lsaccel.ops.adam import Settings, adam_coefficients
from lsaccel.ops.muon import Matrices, Place, muon_direction, muon_update
from tests.support.backends import FLOAT_DTYPES, compare_with_reference


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(("size", "start"), [(4104, 8), (4099, 3)])
def test_kernels_match_references_and_leave_the_rest_alone(kernel_backend, dtype, size, start):
    torch.manual_seed(0)
    aligned, total = size % 8 == 0, 3 * size + 16
    settings = [Settings(0.0, 0.0, 0.0), Settings(0.5, 0.9, 0.0, weight_decay=0.3, gradient_scale=-3.0)]
    places = torch.tensor([Place(slot, 1, start + slot * size, (2 - slot) * size + 16) for slot in range(3)])
    gradients, momenta, weights = torch.randn(total).to(dtype), torch.randn(total), torch.randn(total)
    copy = None if dtype == torch.float32 else torch.randn(total).to(dtype)

    def update(backend, settings, steps, groups, places, gradients, momenta, weights, copy, x, orthogonal):
        coefficients, _ = adam_coefficients(backend, settings, steps, groups=groups)
        shared = backend, coefficients, settings, Matrices(places, size, aligned)
        muon_direction(*shared, gradients, momenta, aligned, x)
        return [x, momenta, *muon_update(*shared, orthogonal, 2.0, weights, copy, follow_copy=not aligned)]

    tables = torch.tensor(settings, dtype=torch.float64), torch.zeros(3).long(), torch.tensor([1, -1, 1]).int(), places
    directions = torch.randn(2, 3, size).half()
    x, after, *_ = compare_with_reference(
        kernel_backend, update, *tables, gradients, momenta, weights, copy, *directions
    )
    assert x.float().norm(dim=1).tolist() == pytest.approx([1, 0, 1], abs=1e-3)
    assert torch.equal(after[size + 16 : 2 * size + 16], momenta[size + 16 : 2 * size + 16])
