"""`ops.activation`'s ReLU inside the product before it, and its gradient inside the product that makes that."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.column_sum import add_partials, write_partials
from lsaccel.ops.contract import (
    CHUNK,
    Backend,
    Dropout,
    Int,
    Out,
    Parameter,
    Tensor,
    ceil_div,
    expect,
    kernel,
    value_of,
)
from lsaccel.ops.product.pipeline import (
    BOX,
    TILE_HEIGHT,
    TILE_WARPS,
    TILE_WIDTH,
    WARP_ROWS,
    has_pipeline,
    pipeline_call,
)
from lsaccel.ops.random import dropout_factors, keep_scale

_BOXES = {0: BOX, 1: BOX, 2: WARP_ROWS}
_LEAST_BUSY = 0.65  # of the card, over the whole launch. Below this cuBLAS's smaller tiles win
_LEAST_DEPTH = 512  # after shorter sums, the tensor cores would mostly wait for the work on each tile


def gains_by_fusing(backend: Backend, x: Tensor, width: int) -> bool:
    """Whether a product of `x` that makes `width` columns is faster with the ReLU inside it, in 16 bits or FP8."""
    if not has_pipeline(backend, x):
        return False
    (rows, depth), multiprocessors = backend.shape(x), backend.device.multiprocessors
    if not rows or depth < _LEAST_DEPTH or depth % (2 * BOX) or width % TILE_WIDTH:
        return False
    down, strips = grid_for(backend, rows, width)
    turns = ceil_div(rows, down * TILE_HEIGHT) * ceil_div(down * strips, multiprocessors)
    return rows * width >= _LEAST_BUSY * turns * multiprocessors * TILE_HEIGHT * TILE_WIDTH


def product_with_relu(
    backend: Backend, x: Tensor, weight: Tensor, bias: Parameter | None, dropout: Dropout
) -> tuple[Tensor, Tensor]:
    """`dropout(relu(x @ weight.T + bias))`, and a bit for each of its elements: whether the gradient passes."""
    (rows, depth), dtype, width = backend.shape(x), backend.dtype(x), backend.shape(weight)[0]
    expect(backend, "the weight", weight, (width, depth), dtype)
    expect(backend, "bias", value_of(bias), (width,), dtype)
    outputs = Out((rows, width), dtype), Out((rows, width // CHUNK), "uint8")
    args = (x, weight, *outputs, value_of(bias), Int(rows), *dropout.args())
    variant = _kernel("product_with_relu", dtype, depth, width)
    y, passed = backend.run(pipeline_call(variant, grid_for(backend, rows, width), args, _BOXES, _forward_reference))
    return y, passed


def product_with_relu_gradient(
    backend: Backend, d_z: Tensor, weight: Tensor, passed: Tensor, bias: Parameter | None, dropout: Dropout
) -> Tensor:
    """For `z = y @ weight.T`, the gradient of the ReLU's input. It adds to that of the `bias` before the ReLU."""
    (rows, depth), dtype, width = backend.shape(d_z), backend.dtype(d_z), backend.shape(weight)[1]
    expect(backend, "the weight", weight, (depth, width), dtype)
    expect(backend, "the saved bitmask", passed, (rows, width // CHUNK), "uint8")
    variant, grid = _kernel("product_with_relu_gradient", dtype, depth, width), grid_for(backend, rows, width)
    outputs = Out((rows, width), dtype), Out((grid[0] * TILE_WARPS, width), "float32")
    args = (d_z, weight, *outputs, passed, Int(rows), keep_scale(dropout.rate))
    d_x, partials = backend.run(pipeline_call(variant, grid, args, _BOXES, _backward_reference))
    add_partials(backend, partials, [bias])
    return d_x


def grid_for(backend: Backend, rows: int, width: int) -> tuple[int, int]:
    strips = width // TILE_WIDTH
    pairs = min(ceil_div(rows, 2 * TILE_HEIGHT), max(1, backend.device.multiprocessors // 2 // strips))
    return 2 * pairs, strips


def pack_bitmask(passes: np.ndarray) -> np.ndarray:
    """In the order of product/relu.cuh: strip, lane, word, neighbour, chunk."""
    by_lane = passes.reshape(len(passes), -1, 2, 16, 4, 2).transpose(0, 1, 4, 2, 5, 3)
    return np.packbits(by_lane.reshape(len(passes), -1), axis=1, bitorder="little")


def unpack_bitmask(passed: np.ndarray) -> np.ndarray:
    by_lane = np.unpackbits(passed, axis=1, bitorder="little").reshape(len(passed), -1, 4, 2, 2, 16)
    return by_lane.transpose(0, 1, 3, 5, 2, 4).reshape(len(passed), -1)


def _kernel(entry: str, dtype: str, depth: int, width: int) -> Kernel:
    return kernel("product/relu.cu", entry, dtype, STEPS=depth // BOX, WIDTH=width)


def _forward_reference(
    x: Any, weight: Any, y: Any, passed: Any, bias: Any, rows: int, seed: Any, site: int, rate: float
) -> None:
    y[...] = np.maximum(x @ weight.T + (0 if bias is None else bias), 0) * dropout_factors(y, seed, site, rate)
    passed[...] = pack_bitmask(y > 0)


def _backward_reference(d_z: Any, weight: Any, d_x: Any, partials: Any, passed: Any, rows: int, scale: float) -> None:
    d_x[...] = d_z @ weight * unpack_bitmask(passed) * np.float32(scale)
    write_partials(partials, d_x)
