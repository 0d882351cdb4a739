import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.contract import Dropout, Parameter
from lsaccel.ops.dropout import apply_dropout
from lsaccel.ops.embedding import embedding_forward
from lsaccel.ops.layer_norm import layer_norm_backward, layer_norm_forward
from lsaccel.ops.table_gradient import add_table_gradient
from tests.support.backends import FLOAT_DTYPES, compare_with_reference, to_backend
from tests.support.op_inputs import REFERENCE, Inputs, dropout, every_dtype, seeded

SIDE = 512
FIVE_SIGMA = 5 / SIDE  # of a correlation over SIDE² independent elements


def kept(backend, drop):
    return apply_dropout(backend, *to_backend(backend, (torch.ones(SIDE, SIDE), drop))).cpu().ne(0).double()


def correlation(a, b):
    return float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1])


@every_dtype
@pytest.mark.parametrize("count", [1, 7, 8, 4096, 4097, 20_003])
def test_kernel_matches_reference(kernel_backend, dtype, count):
    compare_with_reference(kernel_backend, apply_dropout, Inputs(dtype).normal(count), dropout(0.3))


@seeded
@given(
    shape=st.lists(st.integers(1, 23), max_size=3),
    dtype=st.sampled_from(FLOAT_DTYPES),
    rate=st.sampled_from([0.0, 0.1, 0.5, 0.9, 1.0]),
    seed=st.integers(-(2**63), 2**63 - 1),
    site=st.integers(0, 2**40),
)
def test_any_shape_rate_seed_and_site(kernel_backend, shape, dtype, rate, seed, site):
    compare_with_reference(kernel_backend, apply_dropout, Inputs(dtype).normal(*shape), dropout(rate, seed, site))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_keep_rate_and_neighbours(kernel_backend, rate):
    mask = kept(kernel_backend, dropout(rate))
    assert abs(mask.mean() - (1 - rate)) < FIVE_SIGMA * math.sqrt(rate * (1 - rate))
    for distance in (1, 2, 3, 4, 7, 8, 16, 256, SIDE, 4096):
        assert abs(correlation(mask, mask.flatten().roll(distance))) < FIVE_SIGMA


def test_another_seed_rank_or_site_is_independent(kernel_backend):
    names = [(0, 0), (1, 0), (0, 1), (1, 1), (1 << 32, 0), (0, 1 << 32)]
    masks = [kept(kernel_backend, dropout(0.5, seed, site)) for seed, site in names]
    assert torch.equal(masks[0], kept(kernel_backend, dropout(0.5, 0, 0)))
    for a, b in itertools.combinations(masks, 2):
        assert abs(correlation(a, b)) < FIVE_SIGMA


@pytest.mark.parametrize("width", [37, 512])
def test_every_op_regenerates_the_same_mask_in_both_directions(kernel_backend, width):
    backend, rows = kernel_backend, 19
    ones, ids, drop = to_backend(backend, (torch.ones(rows, width), torch.arange(rows).int(), dropout(0.5)))
    mask = embedding_forward(backend, ids, ones, dropout=drop)
    table = Parameter(ones)
    add_table_gradient(backend, ones, ids, table, dropout=drop)
    activated, gates = activation_forward(backend, ones.clone(), None, "relu", drop)
    assert mask.unique().tolist() == [0, 2]
    for other in (
        table.gradient,
        activated,
        activation_backward(backend, ones.clone(), gates, None, "relu", drop),
        layer_norm_forward(backend, ones, None, dropout=drop).output,
        layer_norm_backward(backend, ones, None, None, None, dropout=drop)[0],
    ):
        assert torch.equal(other, mask)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_dropped_infinity_still_shows(kernel_backend):
    y = compare_with_reference(kernel_backend, apply_dropout, torch.full((64,), math.inf), dropout(0.5))
    assert not y.isfinite().any()


@pytest.mark.parametrize("drop", [dropout(-0.1), dropout(1.5), dropout(math.nan), Dropout(0.1)])
def test_a_bad_rate_or_missing_seed_is_refused(drop):
    with pytest.raises(ValueError, match="dropout"):
        apply_dropout(REFERENCE, torch.ones(3), drop)
