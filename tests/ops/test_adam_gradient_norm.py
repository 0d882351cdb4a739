"""The gradient norm against float64."""

import pytest
import torch

from lsaccel.ops.flat_tiles import TILE, cut_into_tiles
from lsaccel.ops.gradient_norm import gradient_norm, square_sums
from tests.support.backends import FLOAT_DTYPES, compare_with_reference


def norm_of(backend, gradients, tiles=None):
    return gradient_norm(backend, square_sums(backend, gradients, tiles))


def measured(backend, *args):
    return float(compare_with_reference(backend, norm_of, *args, tolerance=1e-6))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("size", [0, 1, 3, 1023, 1025, 3 * TILE + 7])
def test_norm(kernel_backend, dtype, size):
    gradients = torch.randn(size, generator=torch.Generator().manual_seed(size)).to(dtype)
    assert measured(kernel_backend, gradients) == pytest.approx(float(gradients.double().norm()), rel=1e-6)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_the_largest_finite_gradients_have_a_finite_norm(kernel_backend, dtype):
    largest = torch.finfo(dtype).max
    assert measured(kernel_backend, torch.full((10_000,), largest, dtype=dtype)) == pytest.approx(100 * largest)


def test_only_the_ranges_are_read(kernel_backend):
    gradients = torch.full((2 * TILE,), float("nan"))
    gradients[3:7], gradients[9 : TILE + 9] = 0.0, 2.0
    tiles = torch.from_numpy(cut_into_tiles([(3, 4), (9, TILE)]).table)
    assert measured(kernel_backend, gradients, tiles) == pytest.approx(2 * TILE**0.5)


def test_the_final_sum_takes_any_number_of_tiles(kernel_backend):
    sums = torch.arange(20_001, dtype=torch.float64)
    assert float(compare_with_reference(kernel_backend, gradient_norm, sums)) ** 2 == pytest.approx(20_001 * 10_000)
