import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lsaccel.ops.softmax import softmax_backward, softmax_forward
from tests.support.backends import FLOAT_DTYPES, assert_close, compare_with_reference
from tests.support.op_inputs import REFERENCE, Inputs, every_dtype, leaves, seeded


def random_padding(inputs, batch, keys):
    padding = inputs.normal(batch, keys) > 0.5
    padding[:, 0] = False
    return padding.byte()


def check(backend, dtype, shape, padded, causal):
    inputs = Inputs(dtype)
    padding = random_padding(inputs, shape[0], shape[-1]) if padded else None
    y = compare_with_reference(backend, softmax_forward, inputs.normal(*shape, scale=2), padding, causal)
    compare_with_reference(backend, softmax_backward, inputs.normal(*shape), y)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_reference_matches_autograd(padded, causal):
    inputs = Inputs(torch.float64)
    x, d_y = inputs.normal(2, 2, 3, 9, 11)
    padding = random_padding(inputs, 2, 11) if padded else None
    y = softmax_forward(REFERENCE, x.clone(), padding, causal)

    (leaf,) = leaves(x)
    scores = leaf.masked_fill(padding.bool()[:, None, None], -math.inf) if padded else leaf
    expected = scores.masked_fill(torch.ones(9, 11).triu(1).bool() & causal, -math.inf).softmax(-1)
    expected.backward(d_y)
    assert_close((y, softmax_backward(REFERENCE, d_y.clone(), y)), (expected, leaf.grad))


@pytest.mark.parametrize("keys", [1, 31, 32, 33, 64, 128, 256, 301, 512, 1024, 1025, 2048, 2049])
def test_every_size_class(kernel_backend, keys):
    check(kernel_backend, torch.float32, (2, 3, 5, keys), padded=True, causal=False)


@every_dtype
@pytest.mark.parametrize("shape", [(2, 2, 40, 40), (2, 35, 33), (1, 3, 1032)])
def test_causal(kernel_backend, dtype, shape):
    check(kernel_backend, dtype, shape, padded=True, causal=True)


@seeded
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(2, 20), st.integers(2, 128)),
    dtype=st.sampled_from(FLOAT_DTYPES),
    padded=st.booleans(),
    causal=st.booleans(),
)
def test_any_shape(kernel_backend, shape, dtype, padded, causal):
    check(kernel_backend, dtype, shape, padded, causal)


@pytest.mark.parametrize("keys", [33, 64, 1025])
def test_junk_under_the_mask_changes_nothing_and_an_empty_row_gives_zeros(kernel_backend, keys):
    inputs = Inputs()
    x, padding = inputs.normal(3, 4, keys), random_padding(inputs, 3, keys)
    padding[1] = 1
    clean = compare_with_reference(kernel_backend, softmax_forward, x, padding)
    assert not clean[1].any()
    for junk in (math.nan, math.inf):
        dirty = x.masked_fill(padding.bool()[:, None], junk)
        assert torch.equal(compare_with_reference(kernel_backend, softmax_forward, dirty, padding), clean)


@pytest.mark.parametrize("keys", [33, 1025])
def test_extreme_scores(kernel_backend, keys):
    x = Inputs().normal(4, keys)
    x[0] -= 1e4
    x[1, -1] = 6e4
    x[2, :-2] = -math.inf
    x[3, 5] = math.nan
    assert_close(compare_with_reference(kernel_backend, softmax_forward, x), x.double().softmax(-1))


def test_a_mask_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="padding mask"):
        softmax_forward(REFERENCE, torch.ones(2, 3, 4), torch.zeros(2, 3, dtype=torch.uint8))
