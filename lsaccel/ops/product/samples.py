"""Each of lsaccel's own products, for the catalogue."""

from __future__ import annotations

import numpy as np

from lsaccel.ops.contract import Backend, Parameter, Tensor, ceil_div
from lsaccel.ops.fp8.cast import cast_with_next_weight
from lsaccel.ops.fp8.relu_product import TERMS, fp8_product_with_relu, fp8_product_with_relu_gradient
from lsaccel.ops.product.pipeline import TILE_WIDTH
from lsaccel.ops.product.relu import product_with_relu, product_with_relu_gradient
from lsaccel.ops.product.weight_gradients import Pending, add_weight_gradients
from lsaccel.ops.sample_inputs import Inputs, Sizes

_ROWS = 75


def products(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    dtype, dropout = "bfloat16" if inputs.dtype == "bfloat16" else "float16", inputs.dropout()
    depth, width = ceil_div(sizes.width, TERMS) * TERMS, ceil_div(sizes.feed_forward, TILE_WIDTH) * TILE_WIDTH
    # Sums of small whole numbers are exact, so no rounding decides whether a gradient passes.
    random, shapes = np.random.default_rng(0), ((_ROWS, depth), (width, depth), (depth, width), (width,))
    x, first, second, offsets = (inputs.tensor(random.integers(-1, 2, shape, np.int8), dtype) for shape in shapes)
    bias = Parameter(offsets)
    y, passed = product_with_relu(backend, x, first, bias, dropout)
    d_x = product_with_relu_gradient(backend, x, second, passed, bias, dropout)

    factors, next_weight = cast_with_next_weight(backend, x, first, second, gradient=False)
    y8, passed = fp8_product_with_relu(backend, factors, dtype, bias, dropout, next_weight)
    factors, next_weight = cast_with_next_weight(backend, x, second, first, gradient=True)
    d_x8 = fp8_product_with_relu_gradient(backend, factors, dtype, passed, bias, dropout, next_weight)

    weight, *sides = (inputs.normal(rows, TILE_WIDTH, dtype=dtype) for rows in (TILE_WIDTH, _ROWS, _ROWS))
    add_weight_gradients(backend, [pending := Pending(Parameter(weight), *sides)])
    return [y, d_x, *y8.by_columns, *d_x8.by_columns, bias.gradient, pending.weight.gradient]
