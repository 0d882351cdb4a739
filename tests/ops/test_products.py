"""The products that lsaccel runs itself on Hopper."""

import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.contract import Dropout, Parameter
from lsaccel.ops.fp8.cast import cast_with_next_weight
from lsaccel.ops.fp8.formats import E4M3, E5M2
from lsaccel.ops.fp8.relu_product import fp8_product_with_relu, fp8_product_with_relu_gradient
from lsaccel.ops.product.relu import product_with_relu, product_with_relu_gradient
from lsaccel.ops.product.weight_gradients import Pending, add_weight_gradients
from tests.support.backends import PoisonedCudaBackend, assert_close, compare_with_reference, map_tensors, to_backend
from tests.support.fp8 import assert_holds


@pytest.fixture
def hopper(kernel_backend):
    if kernel_backend.device.arch != 90:
        pytest.skip("needs an H100 or an H200")
    return kernel_backend


def whole_numbers(*shape, dtype):
    """Their products are exact, so that no rounding decides which side of zero a sum is on."""
    return torch.randint(-3, 4, shape).to(dtype)


def relu_case(rows, depth, width, dtype, rate, biased=True):
    torch.manual_seed(rows)
    x, d_z, first, second = (
        whole_numbers(*shape, dtype=dtype) for shape in ((rows, depth), (rows, depth), (width, depth), (depth, width))
    )
    bias = Parameter(whole_numbers(width, dtype=dtype) + 0.5) if biased else None
    return x, d_z, first, second, bias, Dropout(rate, torch.tensor([2**40 + 7]), site=3)


def fused_relu(backend, x, d_z, first, second, bias, dropout):
    y, passed = product_with_relu(backend, x, first, bias, dropout)
    return y, product_with_relu_gradient(backend, d_z, second, passed, bias, dropout), passed


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_the_references_give_what_a_product_and_the_activation_do(rate):
    case, backend = relu_case(37, 64, 512, torch.float32, rate), ReferenceBackend()
    x, d_z, first, second, bias, dropout = to_backend(backend, case)
    y, passed = activation_forward(backend, x @ first.T, bias, "relu", dropout)
    d_x = activation_backward(backend, d_z @ second, passed, bias, "relu", dropout)
    assert_close((*fused_relu(backend, *case)[:2], case[4].gradient), (y, d_x, bias.gradient))


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype", "rate", "biased"),
    [
        (1, 64, 256, torch.float16, 0.0, False),
        (131, 192, 512, torch.bfloat16, 0.1, True),
        (300, 128, 256, torch.float16, 0.5, True),
        (20, 1088, 256, torch.float16, 0.1, True),
    ],
)
def test_relu_in_a_product_matches_its_reference(hopper, rows, depth, width, dtype, rate, biased):
    compare_with_reference(hopper, fused_relu, *relu_case(rows, depth, width, dtype, rate, biased))


def test_a_value_that_is_not_finite_shows_through_the_relu_and_dropout(hopper):
    x, d_z, *others = to_backend(hopper, relu_case(9, 64, 256, torch.float16, 0.5))
    x[2, 0], d_z[5, 0] = torch.nan, torch.nan
    y, d_x, _ = fused_relu(hopper, x, d_z, *others)
    for result, row in ((y, 2), (d_x, 5)):
        assert result.isnan().any(dim=1).tolist() == [index == row for index in range(9)]


def fused_fp8_relu(backend, x, d_z, first, second, bias, dropout):
    dtype = backend.dtype(x)
    factors, next_weight = cast_with_next_weight(backend, x, first, second, gradient=False)
    y, passed = fp8_product_with_relu(backend, factors, dtype, bias, dropout, next_weight)
    factors, next_weight = cast_with_next_weight(backend, d_z, second, first, gradient=True)
    return y, fp8_product_with_relu_gradient(backend, factors, dtype, passed, bias, dropout, next_weight), passed


def check_fp8_relu(backend, case):
    """The factors are exact in FP8, so the results are those of 16 bits, rounded once."""
    exact = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, case)
    y, d_x, passed = fused_relu(ReferenceBackend(), *exact)
    for each in (backend, ReferenceBackend()):
        y8, d_x8, own_passed = fused_fp8_relu(each, *(own := to_backend(each, case)))
        assert_holds(y8, y, case[3], E4M3, slack=2**-12)
        assert_holds(d_x8, d_x, case[2].T, E5M2, slack=2**-12)
        assert torch.equal(own_passed.cpu(), passed)
        if case[4] is not None:
            assert_close(own[4].gradient, exact[4].gradient)


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype", "rate", "biased"),
    [(1, 128, 256, torch.float16, 0.0, False), (261, 256, 512, torch.bfloat16, 0.5, True)],
)
def test_relu_in_an_fp8_product_writes_both_layouts(hopper, rows, depth, width, dtype, rate, biased):
    case = relu_case(rows, depth, width, dtype, rate, biased)
    check_fp8_relu(hopper, case)
    kernels, references = (fused_fp8_relu(each, *to_backend(each, case)) for each in (hopper, ReferenceBackend()))
    assert [each.by_rows.scale.item() for each in kernels[:2]] == [each.by_rows.scale.item() for each in references[:2]]


@pytest.mark.parametrize("sample", ["too small", "too large"])
def test_an_fp8_product_whose_sample_misleads_is_made_again(hopper, sample):
    x, d_z, first, second, _, dropout = relu_case(9, 384, 256, torch.bfloat16, 0.0)
    for left, right in ((x, first), (d_z, second.T)):
        if sample == "too small":
            left[:, :128] = 0
        else:  # the second step cancels the first
            left[:, 128:256], right[:, 128:256] = -left[:, :128], right[:, :128]
            left[:, 256:] /= 32
    check_fp8_relu(hopper, (x, d_z, first, second, None, dropout))


@pytest.mark.parametrize("place", range(4), ids=["x", "d_z", "first weight", "second weight"])
def test_an_fp8_product_passes_on_a_value_that_is_not_finite(hopper, place):
    case = to_backend(hopper, relu_case(9, 128, 256, torch.float16, 0.5))
    case[place][8, 127] = torch.inf
    y, d_x, _ = fused_fp8_relu(hopper, *case)
    scales = y.by_rows.scale, d_x.by_rows.scale, d_x.weight.scale, y.weight.scale
    spoiled = {0: [0], 1: [1], 2: [0, 2], 3: [1, 3]}[place]
    assert [bool(scale.isnan()) for scale in scales] == [index in spoiled for index in range(4)]


def weight_gradients_case(rows, shapes, dtype):
    torch.manual_seed(rows)
    return [
        Pending(
            Parameter(torch.zeros(shape, dtype=dtype), gradient=torch.randn(shape).to(dtype), filled=bool(index % 2)),
            *(torch.randn(rows, size).to(dtype) for size in shape),
        )
        for index, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize(
    ("rows", "shapes", "dtype"),
    [(200, [(256, 256)], torch.float16), (7, [(512, 256), (256, 512), *[(256, 256)] * 4], torch.bfloat16)],
)
def test_batched_weight_gradients_overwrite_or_add(hopper, rows, shapes, dtype):
    batch = weight_gradients_case(rows, shapes, dtype)
    expected = [d_y.double().T @ x.double() + weight.filled * weight.gradient.double() for weight, d_y, x in batch]
    compare_with_reference(hopper, add_weight_gradients, batch)
    add_weight_gradients(hopper, batch := to_backend(hopper, batch))
    assert_close([each.weight.gradient for each in batch], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "depth", "width"), [(3904, 512, 2048), (7961, 1024, 4096), (2900, 768, 3072)])
def test_blocks_that_run_together_give_the_same_bits_every_time(rows, depth, width):
    if (backend := PoisonedCudaBackend()).device.arch != 90:
        pytest.skip("needs an H100 or an H200")
    relu = relu_case(rows, depth, width, torch.float16, 0.1)
    batch = weight_gradients_case(rows, [(width, depth), (depth, width), (depth, depth)], torch.float16)
    compare_with_reference(backend, fused_relu, *relu)
    compare_with_reference(backend, add_weight_gradients, batch)
    check_fp8_relu(backend, relu)

    def results():
        add_weight_gradients(backend, own := to_backend(backend, batch))
        found = [each.weight.gradient for each in own]
        for op in (fused_relu, fused_fp8_relu):
            map_tensors(found.append, op(backend, *to_backend(backend, relu)))
        return found

    first = results()
    for _ in range(10):
        assert all(map(torch.equal, results(), first))
