"""The kernel tables compare like with like, on the published grids."""

import functools

import pytest
import torch

from lsaccel.bench.kernels.cases import build_case, through_autograd
from lsaccel.bench.kernels.grid import GROUPS, kernel_cells
from lsaccel.bench.kernels.times import count_sets

SMALL = kernel_cells(GROUPS, ["fp32"], small=True)


def flat(value):
    return torch.cat([part.detach().double().flatten() for part in (value if isinstance(value, tuple) else [value])])


def fresh(case):
    torch.manual_seed(0)
    return case.make()


@pytest.mark.parametrize("cell", SMALL, ids=lambda cell: cell.kernel)
def test_the_kernel_and_pytorch_compute_the_same(cell):
    case = build_case(cell, dropout_rate=0.0)
    before, inputs = fresh(case), fresh(case)
    output, backward = case.fused(*(tensor.detach() for tensor in inputs.tensors), *inputs.gradients)
    found = [flat(output), *([flat(backward())] if backward else [])]
    assert len(found) == len(case.moved_bytes)
    for function in filter(None, (case.pytorch, case.compilable)):
        function = functools.partial(function, backend="math") if cell.group == "attention" else function
        output, backward = through_autograd(function, fresh(case))
        output = output[0] if cell.group == "layer-norm" and isinstance(output, tuple) else output
        expected = [flat(output), *([flat(backward())] if backward else [])]
        start = flat(before.tensors[1]) if cell.group == "adam" else 0  # judge the update, which is small
        for mine, theirs in zip(found, expected, strict=True):
            assert (mine - theirs).norm() <= (1e-2 if cell.group == "adam" else 1e-5) * (theirs - start).norm()


def test_the_grids_are_whole():
    cells = kernel_cells(GROUPS, None, small=False)
    for group, count in (("dropout", 9), ("softmax", 10 + 1)):  # LightSeq's grids, and one large softmax
        assert sorted(cell.precision for cell in cells if cell.group == group) == ["fp16"] * count + ["fp32"] * count
    for name in ("attention", "causal attention"):
        lengths = {cell.sizes[1] for cell in cells if cell.kernel == name}
        assert lengths == {28, *(2**power for power in range(4, 15))}
    assert len(set(cells)) == len(cells)


@pytest.mark.parametrize("moved", [400_000, 4_000_000, 40_000_000, 400_000_000, 4_000_000_000])
def test_the_sets_of_inputs_outgrow_the_cache(moved):
    cache = 50 << 20
    assert (count_sets(moved, moved // 2, cache) - 1) * moved > 3 * cache
