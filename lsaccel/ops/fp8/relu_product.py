"""`ops.product.relu` in FP8. Its results are never written in 16 bits, and are cast as `ops.fp8.cast` does it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lsaccel.ops.column_sum import add_partials, write_partials
from lsaccel.ops.contract import CHUNK, Backend, Dropout, InOut, Int, Out, Parameter, Tensor, expect, kernel, value_of
from lsaccel.ops.fp8.cast import Factors, Scaled, pitch_for, write_by_columns
from lsaccel.ops.fp8.formats import E4M3, E5M2, Format, exponent_for
from lsaccel.ops.product.pipeline import BOX, TILE_HEIGHT, TILE_WARPS, TILE_WIDTH, pipeline_call
from lsaccel.ops.product.relu import grid_for, pack_bitmask, unpack_bitmask
from lsaccel.ops.random import dropout_factors, keep_scale

TERMS = 2 * BOX  # of the sum, in a step
_BOXES = {0: BOX, 1: BOX, 2: TILE_HEIGHT, 3: TILE_WIDTH}

# Takes the product and the kernel's own arguments. Returns the result, and the largest magnitude that it notes.
_Finish = Callable[..., tuple[np.ndarray, float]]


def fp8_product_with_relu(
    backend: Backend, x: Factors, dtype: str, bias: Parameter | None, dropout: Dropout, next_weight: Scaled
) -> tuple[Factors, Tensor]:
    """The factors of `dropout(relu(x @ weight.T + bias)) @ next_weight.T`, and whether each gradient passes."""
    rows, width = backend.shape(x.by_rows.data)[0], backend.shape(x.weight.data)[0]
    expect(backend, "bias", value_of(bias), (width,), dtype)
    passed, own = Out((rows, width // CHUNK), "uint8"), (value_of(bias), *dropout.args())
    reference = functools.partial(_reference, E4M3, _finish_forward, keep_scale(dropout.rate))
    return _run(backend, "fp8_product_with_relu", dtype, x, next_weight, passed, own, reference)


def fp8_product_with_relu_gradient(
    backend: Backend,
    d_z: Factors,
    dtype: str,
    passed: Tensor,
    bias: Parameter | None,
    dropout: Dropout,
    next_weight: Scaled,
) -> Factors:
    """The gradient of the ReLU's input, with the transposed `next_weight`. It adds to the gradient of `bias`."""
    rows, width = backend.shape(d_z.by_rows.data)[0], backend.shape(d_z.weight.data)[0]
    expect(backend, "the saved bitmask", passed, (rows, width // CHUNK), "uint8")
    sums = Out((grid_for(backend, rows, width)[0] * TILE_WARPS, width), "float32")
    keep = keep_scale(dropout.rate)
    reference = functools.partial(_reference, E5M2, _finish_backward, keep)
    entry = "fp8_product_with_relu_gradient"
    factors, partials = _run(backend, entry, dtype, d_z, next_weight, sums, (passed, keep), reference)
    add_partials(backend, partials, [bias])
    return factors


def _run(
    backend: Backend,
    entry: str,
    dtype: str,
    given: Factors,
    next_weight: Scaled,
    output: Out,
    own: Sequence[Any],
    reference: Callable[..., None],
) -> tuple[Factors, Tensor]:
    """Both launches. `output` is the first of the kernel's own arguments, and `own` are the others."""
    (a, a_scale), (b, b_scale) = given.by_rows, given.weight
    (rows, depth), width = backend.shape(a), backend.shape(b)[0]
    variant = kernel("fp8/relu_product.cu", entry, dtype, STEPS=depth // TERMS, WIDTH=width)
    grid = grid_for(backend, rows, width)

    def launch(by_rows: Any, by_columns: Any, notes: Any, scale: Any, result: Any) -> list[Tensor]:
        args = (a, b, by_rows, by_columns, notes, scale, a_scale, b_scale, Int(rows), result, *own)
        return backend.run(pipeline_call(variant, grid, args, _BOXES, reference))

    layouts = Out((rows, width), "uint8"), Out((width, pitch_for(rows)), "uint8")
    by_rows, by_columns, notes, result = launch(
        *layouts, Out((1 + math.prod(grid) * TILE_WARPS,), "float32"), None, output
    )
    by_rows, by_columns, scale, result = launch(
        InOut(by_rows), InOut(by_columns), notes, Out((1,), "float32"), InOut(result)
    )
    return Factors(Scaled(by_rows, scale), Scaled(by_columns, scale), next_weight), result


def _reference(format_: Format, finish: _Finish, keep: float, a: Any, b: Any, *args: Any) -> None:
    (by_rows, by_columns, notes, scale, a_scale, b_scale, _rows), own = args[:7], args[7:]
    left, right = format_.decode(a) * a_scale, E4M3.decode(b) * b_scale
    if scale is None:
        notes[...] = 0
        notes[0] = exponent = _guess(format_, left, right, keep)
    elif (exponent := format_.settle_into(scale, notes)) == notes[0]:
        return
    matrix, largest = finish(left @ right.T, *own)
    by_rows[...] = format_.encode(matrix, exponent)
    write_by_columns(by_columns, by_rows)
    if scale is None:
        notes[1] = largest


def _guess(format_: Format, left: np.ndarray, right: np.ndarray, keep: float) -> int:
    sample = left[:TILE_HEIGHT, :TERMS] @ right[:TILE_WIDTH, :TERMS].T
    rows, columns = np.indices(sample.shape)
    taken = (rows // 8 % 2 == columns // CHUNK % 2) & (columns % 2 == 0)
    return exponent_for(np.abs(sample[taken]).max() * keep * math.sqrt(left.shape[1] / TERMS), format_.guessed)


def _finish_forward(product: Any, passed: Any, bias: Any, seed: Any, site: int, rate: float) -> tuple[Any, float]:
    positive = np.maximum(product + (0 if bias is None else bias), 0)
    y = positive * dropout_factors(positive, seed, site, rate)
    passed[...] = pack_bitmask(y > 0)
    return y, positive.max() * keep_scale(rate)


def _finish_backward(product: Any, partials: Any, passed: Any, keep: float) -> tuple[Any, float]:
    d_x = product * unpack_bitmask(passed) * np.float32(keep)
    write_partials(partials, d_x)
    return d_x, np.abs(d_x).max()
