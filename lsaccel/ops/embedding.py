"""Embedding look-up: `y = dropout(scale * table[ids] + position_table[positions])`.

A negative id marks a filler row, which is all zeros. An index past its table gives a row of NaN and
never a wild read; callers that have the ids on the host refuse them first.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import (
    CHUNK,
    NO_DROPOUT,
    Backend,
    Call,
    Dropout,
    InOut,
    Int,
    Out,
    Parameter,
    Tensor,
    ceil_div,
    expect,
    kernel,
)
from lsaccel.ops.random import dropout_factors

_FORWARD_THREADS = 128
_FORWARD_CHUNKS = 2  # for each thread
_BACKWARD_THREADS = 256
_WINDOW = 64  # the sorted rows of one block
_SLAB_CHUNKS = 8  # and its chunks of columns


def embedding_forward(
    backend: Backend,
    ids: Tensor,
    table: Tensor,
    scale: float = 1.0,
    positions: Tensor | None = None,
    position_table: Tensor | None = None,
    dropout: Dropout = NO_DROPOUT,
) -> Tensor:
    """`ids` and `positions` are int32 `[rows]`; the result is `[rows, width]`."""
    (vocabulary, width), dtype = backend.shape(table), backend.dtype(table)
    rows = backend.shape(ids)[0]
    expect(backend, "ids", ids, (rows,), "int32")
    expect(backend, "positions", positions, (rows,), "int32")
    expect(backend, "the position table", position_table, (None, width), dtype)
    if position_table is not None and positions is None:
        raise ValueError("a position table needs positions")
    position_count = 0 if position_table is None else backend.shape(position_table)[0]
    (y,) = backend.run(
        Call(
            _kernel("embedding_forward", dtype, width),
            (ceil_div(rows * ceil_div(width, CHUNK), _FORWARD_THREADS * _FORWARD_CHUNKS),),
            _FORWARD_THREADS,
            (
                *(ids, table, positions, position_table, Out((rows, width), dtype)),
                *(Int(rows), Int(vocabulary), Int(position_count), float(scale), *dropout.args()),
            ),
            _forward_reference,
        )
    )
    return y


def add_table_gradient(
    backend: Backend,
    d_y: Tensor,
    ids: Tensor,
    table: Parameter,
    scale: float = 1.0,
    padding_index: int = -1,
    dropout: Dropout = NO_DROPOUT,
) -> None:
    """Adds each row of `d_y` to row `ids[row]` of the table's gradient, in a fixed order.

    Row `padding_index` gets nothing.
    """
    if not table.trainable:
        return
    (vocabulary, width), dtype = backend.shape(table.value), backend.dtype(table.value)
    rows = backend.shape(ids)[0]
    expect(backend, "ids", ids, (rows,), "int32")
    expect(backend, "the gradient", d_y, (rows, width), dtype)
    gradient = table.gradient if table.filled else backend.zeros((vocabulary, width), dtype, table.gradient)
    (table.gradient,) = backend.run(
        Call(
            _kernel("add_table_gradient", dtype, width),
            (ceil_div(rows, _WINDOW), ceil_div(width, _SLAB_CHUNKS * CHUNK)),
            _BACKWARD_THREADS,
            (
                *(d_y, ids, backend.argsort(ids), InOut(gradient)),
                *(Int(rows), Int(vocabulary), Int(padding_index), float(scale), *dropout.args()),
            ),
            _backward_reference,
        )
    )
    table.filled = True


def _kernel(entry: str, dtype: str, width: int) -> Kernel:
    return kernel(
        "embedding.cu",
        entry,
        dtype,
        WIDTH=width,
        FORWARD_THREADS=_FORWARD_THREADS,
        FORWARD_ITEMS=_FORWARD_CHUNKS,
        BACKWARD_THREADS=_BACKWARD_THREADS,
        WINDOW=_WINDOW,
        SLAB_CHUNKS=_SLAB_CHUNKS,
    )


def _look_up(table: Any, indices: Any) -> Any:
    found = table.take(indices, axis=0, mode="clip")
    found[(indices < 0) | (indices >= len(table))] = np.nan
    return found


def _forward_reference(
    ids: Any,
    table: Any,
    positions: Any,
    position_table: Any,
    y: Any,
    rows: int,
    vocabulary: int,
    position_count: int,
    scale: float,
    seed: Any,
    site: int,
    rate: float,
) -> None:
    y[...] = scale * _look_up(table, ids)
    if position_table is not None:
        y += _look_up(position_table, positions)
    y *= dropout_factors(y, seed, site, rate)
    y[ids < 0] = 0


def _backward_reference(
    d_y: Any,
    ids: Any,
    order: Any,
    gradient: Any,
    rows: int,
    vocabulary: int,
    padding_index: int,
    scale: float,
    seed: Any,
    site: int,
    rate: float,
) -> None:
    order = order[((ids >= 0) & (ids < vocabulary) & (ids != padding_index))[order]]
    if len(order):
        distinct, starts = np.unique(ids[order], return_index=True)
        terms = d_y * dropout_factors(d_y, seed, site, rate)
        gradient[distinct] += scale * np.add.reduceat(terms[order], starts, axis=0)
