"""Gradients of biases and norms: sums over rows, in two steps so that their order is fixed.

Each block of a kernel writes one row of fp32 partial sums, and `add_partials` adds those rows up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lsaccel.ops.contract import (
    CHUNK,
    Backend,
    Call,
    InOut,
    Int,
    Out,
    Parameter,
    Size,
    Tensor,
    ceil_div,
    kernel,
    wide,
)

# The block of common/tiles.cuh.
TILE_THREADS = 256
TILE_ROWS = 8
TILE_COLUMNS = 32 * CHUNK
_RESIDENT_TILES = 4

_FINISH_THREADS = 512
_FINISH_COLUMNS = 16
_MOST_TARGETS = 3


def resident_tile_grid(backend: Backend, rows: Size, width: int) -> tuple[int, Size]:
    """A grid of tiles that fits the card at once, which keeps the partial sums few."""
    across = ceil_div(width, TILE_COLUMNS)
    most = max(1, backend.device.multiprocessors * _RESIDENT_TILES // across)
    return across, backend.minimum(ceil_div(rows, 2 * TILE_ROWS), most)


def add_column_sums(backend: Backend, x: Tensor, target: Parameter | None) -> None:
    """Adds the sum of the rows of `x` to the gradient of `target`."""
    if target is None or not target.trainable:
        return
    (rows, width), dtype = backend.shape(x), backend.dtype(x)
    grid = resident_tile_grid(backend, rows, width)
    (partials,) = backend.run(
        Call(
            kernel("rowwise/column_sum.cu", "column_partials", dtype),
            grid,
            TILE_THREADS,
            (x, Out((grid[1], width), wide(dtype)), Int(rows), Int(width)),
            _partials_reference,
        )
    )
    add_partials(backend, partials, [target])


def add_partials(backend: Backend, partials: Tensor, targets: Sequence[Parameter | None]) -> None:
    """Adds `partials`, `[parts, len(targets) * width]`, to the gradients of up to three parameters."""
    wanted = {slot: target for slot, target in enumerate(targets) if target is not None and target.trainable}
    if not wanted:
        return
    parts, stride = backend.shape(partials)
    width = stride // len(targets)
    dtype = backend.dtype(next(iter(wanted.values())).value)
    outputs: list[Any] = [None] * _MOST_TARGETS
    for slot, target in wanted.items():
        shape = tuple(backend.shape(target.value))
        outputs[slot] = InOut(target.gradient) if target.filled else Out(shape, dtype, target.gradient)
    filled = sum(target.filled << slot for slot, target in wanted.items())
    call = Call(
        kernel("rowwise/column_sum.cu", "add_partials", dtype),
        (ceil_div(width, _FINISH_COLUMNS), len(targets)),
        _FINISH_THREADS,
        (partials, *outputs, Int(parts), Int(width), Int(filled)),
        _finish_reference,
    )
    with backend.aside(partials):
        gradients = backend.run(call)
    for target, gradient in zip(wanted.values(), gradients, strict=True):
        target.gradient, target.filled = gradient, True


def write_partials(partials: Any, *matrices: Any) -> None:
    """For references: puts each matrix's column sums side by side in the first row of `partials`."""
    partials[...] = 0
    width = partials.shape[1] // len(matrices)
    for slot, matrix in enumerate(matrices):
        if matrix is not None:
            partials[0, slot * width : (slot + 1) * width] = matrix.sum(axis=0)


def _partials_reference(x: Any, partials: Any, rows: int, width: int) -> None:
    write_partials(partials, x)


def _finish_reference(partials: Any, first: Any, second: Any, third: Any, parts: int, width: int, filled: int) -> None:
    for slot, gradient in enumerate((first, second, third)):
        if gradient is not None:
            total = partials[:, slot * width : (slot + 1) * width].sum(axis=0).reshape(gradient.shape)
            gradient[...] = gradient + total if filled >> slot & 1 else total
