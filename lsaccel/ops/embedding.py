"""Embedding look-up: `y = dropout(scale * table[ids] + position_table[positions])`.

A negative id marks a filler row, which is all zeros. An index past its table gives a row of NaN and
never a wild read; callers that have the ids on the host refuse them first.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.ops.contract import CHUNK, NO_DROPOUT, Backend, Call, Dropout, Int, Out, Tensor, ceil_div, expect, kernel
from lsaccel.ops.random import dropout_factors

_THREADS = 128
_ITEMS = 2  # chunks for each thread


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
            kernel("embedding/embedding.cu", "embedding_forward", dtype, WIDTH=width, THREADS=_THREADS, ITEMS=_ITEMS),
            (ceil_div(rows * ceil_div(width, CHUNK), _THREADS * _ITEMS),),
            _THREADS,
            (
                *(ids, table, positions, position_table, Out((rows, width), dtype)),
                *(Int(rows), Int(vocabulary), Int(position_count), float(scale), *dropout.args()),
            ),
            _forward_reference,
        )
    )
    return y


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
