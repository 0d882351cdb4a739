import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lsaccel.ops.layer_norm import Norm, layer_norm_backward, layer_norm_forward
from tests.support.backends import FLOAT_DTYPES, TOLERANCES, assert_close, compare_with_reference
from tests.support.op_inputs import REFERENCE, Inputs, dropout, every_dtype, leaves, mask_of, seeded


class Parts(NamedTuple):
    norm: str | None = "affine"
    stream: str | None = "pre"
    bias: bool = True
    residual: bool = True
    rate: float = 0.2


EVERY_COMBINATION = [
    Parts(*parts)
    for parts in itertools.product(
        ["affine", "unbiased", "plain", None], ["pre", "post", None], [True, False], [True, False], [0.0, 0.2]
    )
]


def make(dtype, rows, width, parts):
    """The arguments of the forward pass, and those that only the backward pass takes."""
    inputs = Inputs(dtype)
    weight = inputs.parameter(width, mean=1) if parts.norm != "plain" else None
    forward = {
        "x": inputs.normal(rows, width, mean=0.5),
        "norm": parts.norm and Norm(weight, inputs.parameter(width) if parts.norm == "affine" else None, 1e-3),
        "bias": inputs.parameter(width) if parts.bias else None,
        "residual": inputs.normal(rows, width) if parts.residual else None,
        "dropout": dropout(parts.rate),
    }
    backward = {name: forward[name] for name in ("norm", "bias", "dropout")} | {
        "d_output": inputs.normal(rows, width),
        "d_stream": parts.stream and inputs.normal(rows, width),
        "stream_is_normed": parts.stream == "post",
    }
    return forward, backward


def check(backend, dtype, rows, width, parts=EVERY_COMBINATION[1]):
    forward, backward = make(dtype, rows, width, parts)
    # The statistics are fp32, but the kernel takes them from the total after rounding it.
    tolerance = TOLERANCES[dtype]
    _, total, statistics = compare_with_reference(backend, layer_norm_forward, **forward, tolerance=tolerance)
    if statistics is not None:
        assert_close(statistics[:, 1], (total.double().var(1, correction=0) + 1e-3).rsqrt())
    compare_with_reference(backend, layer_norm_backward, total=total, statistics=statistics, **backward)


def test_reference_matches_autograd():
    for parts in EVERY_COMBINATION:
        forward, backward = make(torch.float64, 7, 21, parts)
        parameters = [*(forward["norm"] or (None, None))[:2], forward["bias"]]
        gamma, beta, bias = (parameter and leaves(parameter.value)[0] for parameter in parameters)
        x, residual = leaves(forward["x"], forward["residual"] if parts.residual else torch.zeros(7, 21).double())
        total = residual + (x if bias is None else x + bias) * mask_of(forward["dropout"], x)
        output = F.layer_norm(total, (21,), gamma, beta, 1e-3) if parts.norm else total
        loss = (output * backward["d_output"]).sum()
        if parts.stream:
            loss += ((total if parts.stream == "pre" else output) * backward["d_stream"]).sum()
        loss.backward()

        normed = layer_norm_forward(REFERENCE, **forward)
        gradients = layer_norm_backward(REFERENCE, total=normed.total, statistics=normed.statistics, **backward)
        assert_close(
            (normed.output, normed.total, gradients, [each.gradient for each in parameters if each]),
            (output, total, x.grad, residual.grad, [each.grad for each in (gamma, beta, bias) if each is not None]),
        )


def test_every_combination_of_parts(kernel_backend):
    for parts in EVERY_COMBINATION:
        check(kernel_backend, torch.float32, 11, 37, parts)


@every_dtype
@pytest.mark.parametrize("width", [37, 512, 1024])
def test_usual_widths(kernel_backend, dtype, width):
    check(kernel_backend, dtype, 41, width)


@pytest.mark.parametrize("width", [5, 64, 301, 768, 2049, 4096, 9000])
def test_other_widths(kernel_backend, width):
    check(kernel_backend, torch.float32, 13, width)


@seeded
@given(
    rows=st.integers(1, 150),
    width=st.sampled_from([37, 512, 1024]),
    dtype=st.sampled_from(FLOAT_DTYPES),
    parts=st.sampled_from(EVERY_COMBINATION),
)
def test_any_row_count(kernel_backend, rows, width, dtype, parts):
    check(kernel_backend, dtype, rows, width, parts)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 37), (torch.bfloat16, 768)], ids=str)
def test_rms_norm_matches_autograd(kernel_backend, dtype, width):
    inputs = Inputs(dtype)
    x, d_y, weight = inputs.normal(19, width, mean=2), inputs.normal(19, width), inputs.parameter(width, mean=1)
    x_leaf, weight_leaf = leaves(x.double(), weight.value.double())
    expected = x_leaf * (x_leaf.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight_leaf
    expected.backward(d_y.double())

    def both_ways(backend, x, d_y, norm):
        y, total, statistics = layer_norm_forward(backend, x, norm)
        return y, layer_norm_backward(backend, d_y, total, statistics, norm)[0], norm.weight.gradient

    results = compare_with_reference(kernel_backend, both_ways, x, d_y, Norm(weight, None, 1e-6, rms=True))
    assert_close(results, (expected, x_leaf.grad, weight_leaf.grad))


def test_a_large_mean_does_not_swamp_the_variance(kernel_backend):
    x = Inputs(torch.float16).normal(5, 512, mean=1000)
    normed = compare_with_reference(kernel_backend, layer_norm_forward, x, Norm(None, None))
    assert_close(normed.output, F.layer_norm(x.double(), (512,)))


@pytest.mark.parametrize("width", [1, 512])
def test_a_row_of_zeros_gives_the_bias(kernel_backend, width):
    norm = Norm(Inputs().parameter(width), Inputs(seed=1).parameter(width))
    normed = compare_with_reference(kernel_backend, layer_norm_forward, torch.zeros(3, width), norm)
    assert torch.equal(normed.output, norm.bias.value.expand(3, width))


def test_mismatched_weights_are_refused():
    with pytest.raises(ValueError, match="weight must have shape"):
        layer_norm_forward(REFERENCE, torch.ones(2, 8), Norm(Inputs().parameter(7), None))
    with pytest.raises(TypeError, match="weight must be float32"):
        layer_norm_forward(REFERENCE, torch.ones(2, 8), Norm(Inputs(torch.float16).parameter(8), None))
