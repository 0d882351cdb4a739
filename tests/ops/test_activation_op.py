import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lsaccel.ops.activation import ACTIVATIONS, activation_backward, activation_forward
from lsaccel.ops.column_sum import add_column_sums
from lsaccel.ops.contract import Parameter
from tests.support.backends import FLOAT_DTYPES, assert_close, compare_with_reference, to_backend
from tests.support.op_inputs import REFERENCE, Inputs, dropout, every_dtype, leaves, mask_of, seeded

IN_PYTORCH = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
    "relu_squared": lambda x: F.relu(x) ** 2,
    "linear": lambda x: x,
}


def both_ways(backend, x, bias, d_y, activation, drop, gated=False):
    y, saved = activation_forward(backend, x, bias, activation, drop, gated)
    return y, activation_backward(backend, d_y, saved, bias, activation, drop, gated)


def check(backend, dtype, rows, width, activation, rate=0.2, biased=True):
    inputs = Inputs(dtype)
    x, d_y = inputs.normal(rows, width, scale=2), inputs.normal(rows, width)
    bias = inputs.parameter(width) if biased else None
    compare_with_reference(backend, both_ways, x, bias, d_y, activation, dropout(rate))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_reference_matches_autograd(activation):
    inputs, drop = Inputs(torch.float64), dropout(0.25)
    (x, d_y), bias = inputs.normal(2, 9, 21, scale=2), inputs.parameter(21)
    x_leaf, bias_leaf = leaves(x, bias.value)
    expected = IN_PYTORCH[activation](x_leaf + bias_leaf) * mask_of(drop, x)
    expected.backward(d_y)
    y, d_x = both_ways(REFERENCE, x.clone(), bias, d_y.clone(), activation, drop)
    assert_close((y, d_x, bias.gradient), (expected, x_leaf.grad, bias_leaf.grad))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(kernel_backend, activation):
    check(kernel_backend, torch.float32, 45, 37, activation)


@every_dtype
@pytest.mark.parametrize(("activation", "width"), [("relu", 4096), ("relu", 301), ("gelu", 512), ("gelu_tanh", 512)])
def test_every_dtype(kernel_backend, dtype, activation, width):
    check(kernel_backend, dtype, 70, width, activation)


@seeded
@given(
    rows=st.integers(1, 700),
    dtype=st.sampled_from(FLOAT_DTYPES),
    variant=st.sampled_from([(301, "relu"), (512, "gelu")]),
    rate=st.sampled_from([0.0, 0.1, 1.0]),
    biased=st.booleans(),
)
def test_any_row_count(kernel_backend, rows, dtype, variant, rate, biased):
    check(kernel_backend, dtype, rows, *variant, rate, biased)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_large_inputs_stay_finite_and_a_nan_shows(kernel_backend, activation):
    x = torch.linspace(-1, 1, 37) * torch.tensor([[30.0], [200.0], [6e4], [math.nan]])
    y, d_x = compare_with_reference(kernel_backend, both_ways, x, None, torch.ones_like(x), activation, dropout(0))
    assert y[:3].isfinite().all() and d_x[:3].isfinite().all() and y[3].isnan().all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_reference_matches_autograd(activation):
    inputs, drop = Inputs(torch.float64), dropout(0.25)
    x, d_y, bias = inputs.normal(9, 42, scale=2), inputs.normal(9, 21), inputs.parameter(42)
    x_leaf, bias_leaf = leaves(x, bias.value)
    gate, factor = (x_leaf + bias_leaf).chunk(2, dim=1)
    expected = IN_PYTORCH[activation](gate) * factor * mask_of(drop, d_y)
    expected.backward(d_y)
    y, d_x = both_ways(REFERENCE, x, bias, d_y, activation, drop, gated=True)
    assert_close((y, d_x, bias.gradient), (expected, x_leaf.grad, bias_leaf.grad))


@pytest.mark.parametrize(
    ("dtype", "activation", "width", "biased"),
    [(torch.bfloat16, "gelu_tanh", 512, False), (torch.float16, "silu", 264, True), (torch.float32, "relu", 37, True)],
    ids=str,
)
def test_gated(kernel_backend, dtype, activation, width, biased):
    inputs = Inputs(dtype)
    x, d_y, bias = inputs.normal(70, 2 * width), inputs.normal(70, width), inputs.parameter(2 * width)
    compare_with_reference(kernel_backend, both_ways, x, bias if biased else None, d_y, activation, dropout(0.2), True)


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="'swish'"):
        activation_forward(REFERENCE, torch.ones(2, 8), None, "swish")


@seeded
@given(rows=st.integers(1, 600), width=st.integers(2, 530), dtype=st.sampled_from(FLOAT_DTYPES), filled=st.booleans())
def test_column_sums_overwrite_or_add_in_place(kernel_backend, rows, width, dtype, filled):
    inputs = Inputs(dtype)
    x, before = inputs.normal(rows, width), inputs.normal(width) if filled else inputs.normal(width, mean=math.nan)
    expected = x.double().sum(0) + (before if filled else 0)
    for backend in (kernel_backend, REFERENCE):
        own_x, gradient = to_backend(backend, (x, before))
        add_column_sums(backend, own_x, Parameter(gradient, gradient=gradient, filled=filled))
        assert_close(gradient, expected)


def test_a_frozen_bias_gets_no_gradient():
    bias = Parameter(torch.ones(8), trainable=False)
    both_ways(REFERENCE, torch.ones(2, 8), bias, torch.ones(2, 8), "relu", dropout(0))
    add_column_sums(REFERENCE, torch.ones(2, 8), bias)
    assert bias.gradient is None
