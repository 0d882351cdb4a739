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
SAMPLE_CHUNKS = 32
_THREADS = 256
_UNITS = 2  # of work for each multiprocessor, at most
_SCALE = Out((1,), "float32")
_NO_WEIGHT = (None, None, None, Int(0), Int(0), Int(0))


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
    """A matrix that a cast's kernel computes from `x` and `args`, so that it never exists in 16 bits."""

    kernel: Kernel
    x: Tensor
    args: Sequence[Any] = ()
    reference: Callable[..., np.ndarray] = np.asarray  # takes `x` and `args`, and returns the matrix
    guess: Callable[..., int] | None = None  # the same for the scale's exponent, if a sample of `x` does not give it
    width: int | None = None  # of the matrix, if it is narrower than `x`


def cast_input(backend: Backend, x: Tensor | Source, weight: Tensor) -> Factors:
    return cast(backend, _as_source(backend, x, gradient=False), weight, gradient=False)[0]


def cast_gradient(backend: Backend, d_y: Tensor | Source, weight: Tensor, bias: Parameter | None = None) -> Factors:
    """Also adds the sum of the rows to the gradient of `bias`."""
    return cast(backend, _as_source(backend, d_y, gradient=True), weight, gradient=True, bias=bias)[0]


def cast_with_next_weight(
    backend: Backend, x: Tensor | Source, weight: Tensor, next_weight: Tensor, *, gradient: bool
) -> tuple[Factors, Scaled]:
    """For when the kernel that makes the next product's input writes it in FP8, and cannot cast `next_weight`."""
    factors, (scaled,) = cast(backend, _as_source(backend, x, gradient), weight, next_weight, gradient=gradient)
    return factors, scaled


def cast_weight(backend: Backend, weight: Tensor, *, gradient: bool) -> Scaled:
    """For a product whose input a kernel writes in FP8, with no earlier cast that could take the weight along."""
    shape, variant = backend.shape(weight), _plain_kernel(backend.dtype(weight), gradient)
    units, down = _units(backend, *shape)
    reference = functools.partial(_reference, np.asarray, None, 0, gradient, [0, units])

    def launch(blocks: int, notes: Any, data: Out | InOut, scale: Out | None) -> list[Tensor]:
        no_matrix = None, None, None, None, notes, scale, *[Int(0)] * 4
        args = [*no_matrix, weight, data, scale, *map(Int, (*shape, down)), *_NO_WEIGHT]
        return backend.run(Call(variant, (blocks,), _THREADS, args, reference))

    notes, data = launch(units, Out((2 + units,), "float32"), Out(shape[::-1] if gradient else shape, "uint8"), None)
    return Scaled(*launch(backend.device.multiprocessors, notes, InOut(data), _SCALE)[1:])


def _plain_kernel(dtype: str, gradient: bool) -> Kernel:
    return cast_kernel("plain", "cast_gradient" if gradient else "cast_input", dtype)


def _as_source(backend: Backend, x: Tensor | Source, gradient: bool) -> Source:
    return x if isinstance(x, Source) else Source(_plain_kernel(backend.dtype(x), gradient), x)


def cast_kernel(name: str, entry: str, dtype: str, **defines: int) -> Kernel:
    if dtype not in ("float16", "bfloat16"):
        raise TypeError(f"FP8 products take float16 or bfloat16, not {dtype}")
    return kernel(f"fp8/{name}.cu", entry, dtype, **defines)


def pitch_for(rows: int) -> int:
    return ceil_div(rows, TILE) * TILE


def cast(
    backend: Backend, source: Source, *weights: Tensor, gradient: bool, bias: Parameter | None = None
) -> tuple[Factors, list[Any]]:
    """Takes one or two weights, `[outputs, inputs]`. The factors have the first.

    The list has the outputs among the source's own arguments, and then the second weight.
    """
    (rows, width), dtype, shapes = backend.shape(source.x), backend.dtype(source.x), list(map(backend.shape, weights))
    width = source.width or width
    expect(backend, "the weight", weights[0], (width, None) if gradient else (None, width), dtype)
    expect(backend, "the next weight", weights[-1], (None, None), dtype)
    if not rows or any(size % MULTIPLE for shape in shapes for size in shape):
        raise ValueError(f"an FP8 product needs rows, and a weight whose sizes are multiples of {MULTIPLE}")
    units, (down, *downs) = zip(*(_units(backend, *shape) for shape in ((rows, width), *shapes)), strict=True)
    reference = functools.partial(_reference, source.reference, source.guess, len(source.args), gradient, units)

    def launch(
        blocks: int, own: Sequence[Any], matrix: Sequence[Any], results: Sequence[Sequence[Any]]
    ) -> list[Tensor]:
        args = [source.x, *own, *matrix, *map(Int, (rows, width, pitch_for(rows), down))]
        for weight, result, shape, weight_down in zip(weights, results, shapes, downs, strict=True):
            args += [weight, *result, *map(Int, (*shape, weight_down))]
        return backend.run(
            Call(source.kernel, (blocks,), _THREADS, [*args, *_NO_WEIGHT * (2 - len(weights))], reference)
        )

    sums = Out((down, width), "float32") if bias is not None and bias.trainable else None
    layouts = Out((rows, width), "uint8"), Out((width, pitch_for(rows)), "uint8")
    guessed = iter(
        launch(
            sum(units),
            source.args,
            (*layouts, sums, Out((len(units) + sum(units),), "float32"), None),
            [(Out(shape[::-1] if gradient else shape, "uint8"), None) for shape in shapes],
        )
    )
    own = [InOut(next(guessed)) if isinstance(arg, Out) else arg for arg in source.args]
    by_rows, by_columns, partials = next(guessed), next(guessed), None if sums is None else next(guessed)
    matrix = InOut(by_rows), InOut(by_columns), None, next(guessed), _SCALE
    settled = iter(launch(backend.device.multiprocessors, own, matrix, [(InOut(data), _SCALE) for data in guessed]))
    made = [next(settled) for arg in own if isinstance(arg, InOut)]
    by_rows, by_columns, scale = next(settled), next(settled), next(settled)
    weight, *others = (Scaled(data, next(settled)) for data in settled)
    if partials is not None:
        add_partials(backend, partials, [bias])
    return Factors(Scaled(by_rows, scale), Scaled(by_columns, scale), weight), [*made, *others]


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
    units: Sequence[int],
    x: Any,
    *args: Any,
) -> None:
    own, (by_rows, by_columns, partials, all_notes, scale) = args[:count], args[count : count + 5]
    notes, *weight_notes = np.split(all_notes, np.cumsum(np.add(units, 1))[:-1])
    format_, values = E5M2 if gradient else E4M3, functools.partial(compute, x, *own)
    if scale is None:
        all_notes[...] = 0
        if x is not None:  # a weight may come alone
            notes[0] = sampled_exponent(format_, x) if guess is None else guess(x, *own)
    if x is not None and (matrix := _cast_factor(format_, values, by_rows, notes, scale)) is not None:
        write_by_columns(by_columns, by_rows)
        if partials is not None:
            write_partials(partials, matrix)
    for index, notes in enumerate(weight_notes):
        weight, data, weight_scale = args[(index - 2) * len(_NO_WEIGHT) :][:3]
        if scale is None:
            notes[0] = sampled_exponent(E4M3, weight)
        _cast_factor(E4M3, weight.view, data.T if gradient else data, notes, weight_scale)


def _cast_factor(format_: Format, values: Callable[[], Any], data: Any, notes: Any, scale: Any) -> Any:
    """Returns the matrix, or None where the second launch finds nothing to do."""
    exponent = int(notes[0]) if scale is None else format_.settle_into(scale, notes)
    if scale is not None and exponent == notes[0]:
        return None
    matrix = np.asarray(values(), np.float32)
    data[...] = format_.encode(matrix, exponent)
    if scale is None:
        notes[1] = np.abs(matrix).max()
    return matrix


def write_by_columns(by_columns: Any, by_rows: Any) -> None:
    """For references: the transpose of `by_rows`, and zeros after it."""
    by_columns[:, : len(by_rows)], by_columns[:, len(by_rows) :] = by_rows.T, 0


def sampled_exponent(format_: Format, x: Any) -> int:
    chunks, steps = x.reshape(len(x), -1, CHUNK), np.arange(SAMPLE_CHUNKS)
    sample = chunks[steps * len(x) // SAMPLE_CHUNKS, steps * chunks.shape[1] // SAMPLE_CHUNKS]
    return exponent_for(np.abs(sample).max(), format_.guessed)
