"""The kernels that write FP8: against their references, against PyTorch's rounding, and under jumps in range."""

import numpy as np
import pytest
import torch

from lsaccel.blocks.linear import Linear
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.contract import Dropout, Parameter
from lsaccel.ops.cross_entropy import Smoothing, cross_entropy_backward, cross_entropy_forward
from lsaccel.ops.fp8.activation import cast_activation, cast_activation_gradient
from lsaccel.ops.fp8.cast import cast_gradient, cast_input, cast_weight
from lsaccel.ops.fp8.cross_entropy import cast_loss_gradient
from lsaccel.ops.fp8.formats import E4M3, E5M2
from lsaccel.ops.fp8.gated_activation import cast_gated, cast_gated_gradient
from lsaccel.ops.fp8.layer_norm import dropped_source, normed_source
from lsaccel.ops.layer_norm import Deferred, Norm, layer_norm_backward, layer_norm_forward
from tests.support.backends import assert_close, compare_with_reference, relative_error, to_backend
from tests.support.fp8 import TYPES, assert_holds, values

CPU = ReferenceBackend()


def normal(*shape, dtype=torch.float16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


@pytest.mark.parametrize("format_", TYPES, ids=["e4m3", "e5m2"])
def test_the_reference_rounds_as_pytorch_does(format_):
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float()
    numbers = every_half[every_half.abs() <= format_.largest]
    assert np.array_equal(format_.encode(numbers.numpy(), 0), numbers.to(TYPES[format_]).view(torch.uint8))
    assert np.array_equal(format_.decode(format_.encode(numbers.numpy(), 0)), numbers.to(TYPES[format_]).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "width"), [(1, 16), (131, 144), (300, 2064)])
def test_plain_casts_give_their_references_bytes(kernel_backend, dtype, rows, width):
    x, weight = normal(rows, width, dtype=dtype), normal(48, width, dtype=dtype) / 64
    assert_holds(compare_with_reference(kernel_backend, cast_input, x, weight), x, weight, E4M3)
    bias = Parameter(normal(width, dtype=dtype))
    factors = compare_with_reference(kernel_backend, cast_gradient, x, weight.t().contiguous(), bias)
    assert_holds(factors, x, weight, E5M2)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("outlier", [1, 2000], ids=["guessed", "cast again"])
def test_a_weight_alone_gets_the_bytes_that_it_gets_beside_a_matrix(kernel_backend, gradient, outlier):
    x, weight = normal(3, 272), normal(272, 272)
    weight[-1, -1] *= outlier
    for backend in (kernel_backend, CPU):
        own_x, own = to_backend(backend, (x, weight))
        wanted = (cast_gradient if gradient else cast_input)(backend, own_x, own).weight
        assert all(map(torch.equal, cast_weight(backend, own, gradient=gradient), wanted))


@pytest.mark.parametrize("jump", [0.0, 2.0**-90, 2.0**-20, 300.0, 2.0**20, 2.0**100])
@pytest.mark.parametrize("where", ["one element", "the sample", "all but the sample", "all"])
def test_no_jump_in_range_is_clipped_or_flushed(kernel_backend, where, jump):
    x = normal(130, 32, dtype=torch.bfloat16)
    sampled = torch.zeros(130, dtype=torch.bool).index_fill(0, torch.arange(32) * 130 // 32, True)
    x[{"one element": (129, 3), "the sample": sampled, "all but the sample": ~sampled, "all": ...}[where]] *= jump
    weight = x[:128].clone()
    assert_holds(compare_with_reference(kernel_backend, cast_input, x, weight), x, weight, E4M3)
    weight = weight.t().contiguous()
    assert_holds(compare_with_reference(kernel_backend, cast_gradient, x, weight), x, weight.t(), E5M2)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("row", [0, 39], ids=["sampled", "not sampled"])
@pytest.mark.parametrize("name", ["x", "weight", "d_y"])
def test_an_element_that_is_not_finite_reaches_every_product_it_enters(kernel_backend, name, row, bad):
    given = {"x": normal(40, 32), "weight": normal(48, 32), "d_y": normal(40, 48)}
    given[name][row, 0] = bad
    x, weight, d_y = to_backend(kernel_backend, list(given.values()))
    linear = Linear(Parameter(weight), fp8=True)
    y, saved = linear.forward_saving(kernel_backend, x)
    results = {"d_y": y, "x": linear.backward(kernel_backend, saved, d_y), "weight": linear.weight.gradient}
    for left_out, result in results.items():
        assert result.isfinite().all() if left_out == name else result.isnan().all()


@pytest.mark.parametrize("outlier", [1, 4000], ids=["guessed", "cast again"])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_activations_match_the_16_bit_op(kernel_backend, activation, outlier):
    x, d_y, weight = normal(139, 144), normal(139, 144, seed=1), normal(32, 144)
    x[138, :8] *= outlier
    d_y[138, :8] *= outlier
    bias, dropout = Parameter(normal(144)), Dropout(0.25, torch.tensor([7]), 3)
    own_x, own_d_y, own_weight, own_bias, own_dropout = to_backend(kernel_backend, (x, d_y, weight, bias, dropout))
    y, kept = activation_forward(CPU, x, bias, activation, dropout)
    d_x = activation_backward(CPU, d_y, kept, bias, activation, dropout)
    for backend in (kernel_backend, CPU):
        given = to_backend(backend, (own_x, own_d_y, own_weight, own_bias, own_dropout))
        options = given[3], activation, given[4]
        factors, saved = cast_activation(backend, given[0], *options, given[2])
        assert_holds(factors, y, weight, E4M3, slack=2**-10)
        factors = cast_activation_gradient(backend, given[1], saved, *options, given[2].t().contiguous())
        assert_holds(factors, d_x, weight, E5M2, slack=2**-10)
        assert relative_error(given[3].gradient, bias.gradient) < 2**-10


@pytest.mark.parametrize("outlier", [1, 100], ids=["guessed", "cast again"])
@pytest.mark.parametrize(("activation", "biased"), [("relu", True), ("gelu_tanh", False)])
def test_gated_activations_match_the_16_bit_op(kernel_backend, activation, biased, outlier):
    x, d_y, weights = normal(139, 288), normal(139, 144), (normal(32, 144), normal(288, 48))
    x[138] *= outlier
    d_y[138] *= min(outlier, 20)
    bias, dropout = Parameter(normal(288)) if biased else None, Dropout(0.25, torch.tensor([7]), 3)
    cases = [(each, to_backend(each, (x, d_y, weights, (bias, activation, dropout)))) for each in (kernel_backend, CPU)]
    y, kept = activation_forward(CPU, x, bias, activation, dropout, gated=True)
    d_x = activation_backward(CPU, d_y, kept, bias, activation, dropout, gated=True)
    for backend, (x, d_y, (after, before), options) in cases:
        factors, saved = cast_gated(backend, x, *options, after)
        assert_holds(factors, y, weights[0], E4M3, slack=2**-10)
        factors = cast_gated_gradient(backend, d_y, saved, *options, before)
        assert_holds(factors, d_x, weights[1].t(), E5M2, slack=2**-10)
        assert not biased or relative_error(options[0].gradient, bias.gradient) < 2**-10


def norm_with_deferred_steps(backend, x, d_y, weight, norm, bias, dropout):
    _, total, statistics = layer_norm_forward(backend, x, norm, bias=bias, dropout=dropout, deferred=True)
    _, d_total = layer_norm_backward(backend, d_y, total, statistics, norm, bias=bias, dropout=dropout, deferred=True)
    return (
        cast_input(backend, normed_source(backend, Deferred(total, statistics, norm)), weight),
        cast_gradient(backend, dropped_source(backend, d_total, dropout), weight),
    )


@pytest.mark.parametrize("outlier", [1, 2000], ids=["guessed", "cast again"])
@pytest.mark.parametrize("kind", ["affine", "rms", "bare"])
def test_a_norms_deferred_steps_match_the_16_bit_op(kernel_backend, kind, outlier):
    x, d_y, weight, gamma = normal(139, 272) * 50, normal(139, 272, seed=1), normal(272, 272), normal(272)
    gamma[-1] *= outlier
    d_y[138, :8] *= outlier
    norms = {"affine": Norm(Parameter(gamma), Parameter(gamma.flip(0))), "rms": Norm(Parameter(gamma), None, rms=True)}
    norm, dropout = norms.get(kind, Norm(None, None)), Dropout(0.25, torch.tensor([7]), 3)
    case = x, d_y, weight, norm, Parameter(normal(272, seed=2)), dropout
    *_, norm, bias, _ = to_backend(CPU, case)
    y, total, statistics = layer_norm_forward(CPU, x, norm, bias=bias, dropout=dropout)
    d_x, _ = layer_norm_backward(CPU, d_y, total, statistics, norm, bias=bias, dropout=dropout)
    for backend in (kernel_backend, CPU):
        given = to_backend(backend, case)
        forward, backward = norm_with_deferred_steps(backend, *given)
        assert_holds(forward, y, weight, E4M3, slack=2**-9)
        assert_holds(backward, d_x, weight.t(), E5M2, slack=2**-9)
        assert relative_error(given[4].gradient, bias.gradient) < 2**-10


@pytest.mark.parametrize(("width", "kind"), [(272, "affine"), (1024, "rms"), (21, "bare")])
def test_a_deferred_norm_serves_as_a_residual(kernel_backend, width, kind):
    gamma, beta = (Parameter(normal(width, seed=seed)) for seed in range(2))
    norm = {"affine": Norm(gamma, beta), "rms": Norm(gamma, None, rms=True), "bare": Norm(None, None)}[kind]
    for backend in (kernel_backend, CPU):
        x, branch, own = to_backend(backend, (normal(37, width) * 50 + 9, normal(37, width, seed=1), norm))
        normed, total, statistics = layer_norm_forward(backend, x, own)
        wanted, deferred = (
            layer_norm_forward(backend, branch.clone(), own, residual=residual)
            for residual in (normed, Deferred(total, statistics, own))
        )
        assert_close(deferred, wanted, tolerance=2**-11)  # the residual's own rounding


@pytest.mark.parametrize(("loss_scale", "first"), [(2.0**-10, 0), (1.0, 128), (3000.0, 16)])
def test_the_loss_gradient_keeps_its_smallest_elements(kernel_backend, loss_scale, first):
    logits, weight, smoothing = normal(70, 272) * 4, normal(272 - first, 16), Smoothing.over_others(0.1, 272)
    targets = (torch.arange(70, dtype=torch.int32) * 37 % 272).index_fill(0, torch.tensor([5, 69]), -1)
    d_loss, results = torch.tensor(loss_scale), cross_entropy_forward(CPU, logits, targets, smoothing, -1)
    wanted = cross_entropy_backward(CPU, d_loss, logits.float(), targets, results, smoothing, -1)[:, first:]
    for backend in (kernel_backend, CPU):
        bias = Parameter(weight[:, 0])
        args = to_backend(backend, (d_loss, logits, targets, results, smoothing, -1, weight, bias))
        factors = cast_loss_gradient(backend, *args, first)
        assert_holds(factors, wanted, weight.t(), E5M2)
        assert ((values(factors.by_rows, E5M2) - wanted).abs() <= wanted.abs() / 8 + loss_scale * 2**-28).all()
        assert relative_error(args[-1].gradient, wanted.sum(dim=0)) < 2**-9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_product_and_its_gradients_are_those_of_the_rounded_factors(kernel_backend, dtype, accumulate):
    shapes = ((75, 64), (96, 64), (96,), (75, 96))
    x, weight, bias, d_y = to_backend(kernel_backend, [normal(*shape, dtype=dtype) for shape in shapes])
    linear = Linear(Parameter(weight, True, torch.ones_like(weight), accumulate), Parameter(bias), fp8=True)
    y, saved = linear.forward_saving(kernel_backend, x)
    d_x = linear.backward(kernel_backend, saved, d_y, torch.ones_like(x), accumulate)
    forward, backward = cast_input(CPU, x.cpu(), weight.cpu()), cast_gradient(CPU, d_y.cpu(), weight.cpu())
    x8, weight8, d_y8 = values(forward.by_rows, E4M3), values(forward.weight, E4M3), values(backward.by_rows, E5M2)
    limit = torch.finfo(dtype).eps
    assert relative_error(y, x8 @ weight8.t() + bias.cpu()) < limit
    assert relative_error(d_x, d_y8 @ weight8 + accumulate) < limit
    assert relative_error(linear.weight.gradient, d_y8.t() @ x8 + accumulate) < limit
    assert relative_error(linear.bias.gradient, d_y.double().sum(dim=0)) < limit
