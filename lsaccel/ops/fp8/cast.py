"""Writes a product's factors in FP8, each with a scale that fits its largest element.

Tensor cores multiply FP8 only along rows, so a matrix that takes part in two products is written both ways round.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.column_sum import add_partials, write_partials
from lsaccel.ops.contract import CHUNK, Backend, Call, InOut, Int, Out, Parameter, Tensor, ceil_div, expect, kernel
from lsaccel.ops.fp8.formats import E4M3, E5M2, Format, exponent_for

FIRST_ARCH = 89
MULTIPLE = 16  # of a weight's two sizes
TILE = 128
_THREADS = 256
_UNITS = 2  # of work for each multiprocessor, at most
_SAMPLE_CHUNKS = 32


class Scaled(NamedTuple):
    """A matrix whose values are its FP8 elements times `scale`."""

    data: Tensor  # uint8
    scale: Tensor  # float32 [1]


class Factors(NamedTuple):
    """An input in E4M3 with its weight, or a gradient in E5M2 with the weight's transpose."""

    by_rows: Scaled
    by_columns: Scaled  # the transpose, with zeros up to a multiple of `TILE` rows
    weight: Scaled


class Source(NamedTuple):
    """A kernel that computes a matrix from `x` and `args`."""

    kernel: Kernel
    x: Tensor
    args: Sequence[Any] = ()
    reference: Callable[..., np.ndarray] = np.asarray  # takes `x` and `args`, and returns the matrix
    guess: Callable[..., int] | None = None  # the same for the scale's exponent, if a sample of `x` does not give it
    width: int | None = None  # of the matrix, if it is narrower than `x`


def cast_input(backend: Backend, x: Tensor, weight: Tensor) -> Factors:
    source = Source(cast_kernel("plain", "cast_input", backend.dtype(x)), x)
    return cast(backend, source, weight, gradient=False)[0]


def cast_gradient(backend: Backend, d_y: Tensor, weight: Tensor, bias: Parameter | None = None) -> Factors:
    """Also adds the sum of the rows to the gradient of `bias`."""
    source = Source(cast_kernel("plain", "cast_gradient", backend.dtype(d_y)), d_y)
    return cast(backend, source, weight, gradient=True, bias=bias)[0]


def cast_kernel(name: str, entry: str, dtype: str, **defines: int) -> Kernel:
    if dtype not in ("float16", "bfloat16"):
        raise TypeError(f"FP8 products take float16 or bfloat16, not {dtype}")
    return kernel(f"fp8/{name}.cu", entry, dtype, **defines)


def pitch_for(rows: int) -> int:
    return ceil_div(rows, TILE) * TILE


def cast(
    backend: Backend, source: Source, weight: Tensor, *, gradient: bool, bias: Parameter | None = None
) -> tuple[Factors, list[Tensor]]:
    """Returns the factors, and the outputs among the source's own arguments. `weight` is `[outputs, inputs]`."""
    (rows, width), (outputs, inputs) = backend.shape(source.x), backend.shape(weight)
    width = source.width or width
    expect(backend, "the weight", weight, (width, None) if gradient else (None, width), backend.dtype(source.x))
    if outputs % MULTIPLE or inputs % MULTIPLE or not rows:
        raise ValueError(f"an FP8 product needs rows, and a weight whose sizes are multiples of {MULTIPLE}")
    (units, down), (weight_units, weight_down) = _units(backend, rows, width), _units(backend, outputs, inputs)
    sizes, weight_sizes = (rows, width, pitch_for(rows), down), (outputs, inputs, weight_down)
    reference = functools.partial(_reference, source.reference, source.guess, len(source.args), gradient, units)

    def launch(blocks: int, own: Sequence[Any], matrix: Sequence[Any], weights: Sequence[Any]) -> list[Tensor]:
        args = (source.x, *own, *matrix, *map(Int, sizes), weight, *weights, *map(Int, weight_sizes))
        return backend.run(Call(source.kernel, (blocks,), _THREADS, args, reference))

    layouts = Out((rows, width), "uint8"), Out((width, pitch_for(rows)), "uint8")
    sums = Out((down, width), "float32") if bias is not None and bias.trainable else None
    *made, notes, weight_data = launch(
        units + weight_units,
        source.args,
        (*layouts, sums, Out((2 + units + weight_units,), "float32"), None),
        (Out((inputs, outputs) if gradient else (outputs, inputs), "uint8"), None),
    )
    partials, earlier, scale_out = None if sums is None else made.pop(), iter(made), Out((1,), "float32")
    own = [InOut(next(earlier)) if isinstance(arg, Out) else arg for arg in source.args]
    *made, by_rows, by_columns, scale, weight_data, weight_scale = launch(
        backend.device.multiprocessors,
        own,
        (*map(InOut, earlier), None, notes, scale_out),
        (InOut(weight_data), scale_out),
    )
    if partials is not None:
        add_partials(backend, partials, [bias])
    return Factors(Scaled(by_rows, scale), Scaled(by_columns, scale), Scaled(weight_data, weight_scale)), made


def _units(backend: Backend, rows: int, width: int) -> tuple[int, int]:
    """How many units of work a matrix has, and how many of them share a strip of columns."""
    across, tiles = ceil_div(width, TILE), ceil_div(rows, TILE)
    most = max(1, backend.device.multiprocessors * _UNITS // across)
    down = ceil_div(tiles, ceil_div(tiles, most))
    return across * down, down


def _reference(
    compute: Callable[..., np.ndarray],
    guess: Callable[..., int] | None,
    count: int,
    gradient: bool,
    units: int,
    x: Any,
    *args: Any,
) -> None:
    own, (by_rows, by_columns, partials, notes, scale), weights = args[:count], args[count : count + 5], args[-6:-3]
    (weight, weight_data, weight_scale), format_ = weights, E5M2 if gradient else E4M3
    values = functools.partial(compute, x, *own)
    if scale is None:
        notes[...] = 0
        notes[0] = _sampled_exponent(format_, x) if guess is None else guess(x, *own)
        notes[1 + units] = _sampled_exponent(E4M3, weight)
    if (matrix := _cast_factor(format_, values, by_rows, notes[: 1 + units], scale)) is not None:
        by_columns[:, : len(x)], by_columns[:, len(x) :] = by_rows.T, 0
        if partials is not None:
            write_partials(partials, matrix)
    _cast_factor(E4M3, lambda: weight, weight_data.T if gradient else weight_data, notes[1 + units :], weight_scale)


def _cast_factor(format_: Format, values: Callable[[], Any], data: Any, notes: Any, scale: Any) -> Any:
    """Returns the matrix, or None where the second launch finds nothing to do."""
    exponent = guessed = int(notes[0])
    if scale is not None:
        exponent = format_.settle(guessed, largest := float(notes[1:].max()))
        scale[0] = 2.0**exponent if np.isfinite(largest) else np.nan
        if exponent == guessed:
            return None
    matrix = np.asarray(values(), np.float32)
    data[...] = format_.encode(matrix, exponent)
    if scale is None:
        notes[1] = np.abs(matrix).max()
    return matrix


def _sampled_exponent(format_: Format, x: Any) -> int:
    chunks, steps = x.reshape(len(x), -1, CHUNK), np.arange(_SAMPLE_CHUNKS)
    sample = chunks[steps * len(x) // _SAMPLE_CHUNKS, steps * chunks.shape[1] // _SAMPLE_CHUNKS]
    return exponent_for(np.abs(sample).max(), format_.guessed)
