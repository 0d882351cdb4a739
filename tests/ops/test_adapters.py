"""Low-rank adapters against autograd, and their kernels and that of 4-bit weights against the references."""

import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.adapters import low_rank
from lsaccel.ops.adapters.four_bit import FourBit, Quantised
from lsaccel.ops.adapters.low_rank import LowRank
from lsaccel.ops.contract import Dropout, Parameter, ceil_div
from tests.support.backends import TOLERANCES, assert_close, compare_with_reference

MASKS = Dropout(seed=torch.tensor([2**40 + 7]), site=5)


def operands(rows, inputs, outputs, rank, dtype, filled=False):
    """Two adapters, on the second and fourth quarter of a product's outputs."""
    torch.manual_seed(0)
    weights = [torch.randn(shape, dtype=torch.float64) for shape in ((2 * rank, inputs), (2 * outputs, rank))]
    down, up = (
        Parameter(weight, True, torch.randn_like(weight) if filled else None, filled)
        for weight in (each.to(dtype).to(torch.promote_types(dtype, torch.float32)) for each in weights)
    )
    tensors = [torch.randn(rows, width).to(dtype) for width in (inputs, 4 * outputs, 4 * outputs, inputs)]
    return LowRank(down, up, 0.125, 0.25, stacked=2, first=outputs, step=2 * outputs), *tensors


def both_passes(backend, adapters, x, y, d_y, d_x, masks=MASKS):
    y, low = adapters.forward(backend, x, y, masks)
    return y, adapters.backward(backend, x, low, d_y, d_x, masks), adapters.down.gradient, adapters.up.gradient


def test_the_references_agree_with_autograd_and_each_adapter_has_its_own_mask():
    adapters, x, y, d_y, d_x = operands(40, 13, 6, 3, torch.float64)
    revealing = adapters._replace(down=Parameter(torch.eye(13).repeat(2, 1).double()), up=Parameter(x[:12].clone()))
    masks = revealing.forward(ReferenceBackend(), torch.ones_like(x), y.clone(), MASKS)[1]
    assert masks.unique().tolist() == [0, 4 / 3] and 0.55 < (masks[0] == masks[1]).double().mean() < 0.7
    leaves = [each.clone().requires_grad_() for each in (x, adapters.down.value, adapters.up.value)]
    terms = [(leaves[0] * masks[i]) @ leaves[1].chunk(2)[i].T @ leaves[2].chunk(2)[i].T for i in range(2)]
    expected = y + 0.125 * torch.cat([0 * terms[0], terms[0], 0 * terms[0], terms[1]], dim=1)
    d_input, *gradients = torch.autograd.grad(expected, leaves, d_y)
    wanted = expected, d_x + d_input, *gradients
    assert_close(both_passes(ReferenceBackend(), adapters, x, y, d_y, d_x), wanted)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank", "dtype"),
    [(37, 1064, 136, 16, torch.bfloat16), (33, 21, 70, 35, torch.float16), (5, 18, 5, 3, torch.float32)],
)
def test_the_kernels_match_the_references(rows, inputs, outputs, rank, dtype, kernel_backend):
    arguments = operands(rows, inputs, outputs, rank, dtype, filled=rank == 35)
    compare_with_reference(kernel_backend, both_passes, *arguments, MASKS, tolerance=TOLERANCES[dtype])


def test_many_rows_are_summed_in_parts_and_a_frozen_matrix_gets_no_gradient(kernel_backend):
    adapters, *tensors = operands(low_rank.PART_ROWS + 9, 8, 8, 16, torch.bfloat16, filled=True)
    adapters = adapters._replace(down=Parameter(adapters.down.value, trainable=False))

    def backward(backend, adapters, x, low, d_y):
        assert adapters.backward(backend, x, low, d_y, None, Dropout()) is None and adapters.down.gradient is None

    low = torch.randn(2, len(tensors[0]), 16).bfloat16()
    compare_with_reference(kernel_backend, backward, adapters, tensors[0], low, tensors[2], tolerance=1e-5)


@pytest.mark.parametrize("shape", [(5, 21), (130, 128)])
def test_unpacking_matches_the_reference(shape, kernel_backend):
    def floats(size):
        return Parameter(torch.randn(size))

    def octets(size):
        return Parameter(torch.randint(256, (size,), dtype=torch.uint8))

    count = shape[0] * shape[1]
    blocks = ceil_div(count, 64)
    plain = FourBit(shape, octets(ceil_div(count, 2)), floats(16), 64, floats(blocks))
    nested = FourBit(*plain[:4], floats(ceil_div(blocks, 256)), 256, octets(blocks), floats(256), floats(1))
    weight = Quantised((plain, nested), "bfloat16")
    compare_with_reference(kernel_backend, lambda backend, weight: weight.unpack(backend), weight)
