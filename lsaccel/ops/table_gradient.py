"""The gradient of an embedding table. marked_rows.cuh explains how it finds each id's rows without sorting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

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
    Size,
    Tensor,
    ceil_div,
    expect,
    kernel,
)
from lsaccel.ops.random import dropout_factors

_WARP = 32  # also the ids of a family, and the segments of a word
_SEGMENT = 128  # rows
_FEWEST_FAMILIES = 128  # so that a small table still fills the card
# An id is frequent with more rows than this, plus this share of all.
_COMMON_ROWS, _COMMON_SHARE = 96, 128


class _Tiling(NamedTuple):
    """The choices that embedding/table_gradient.cu leaves open."""

    lane_chunks: int
    min_blocks: int  # that a multiprocessor should hold at once, which limits registers
    block_warps: int = 4
    most_rare: int = 12  # rows
    slab_items: int = 4
    groups: int = 32  # of blocks that sum the frequent ids
    group_chunks: int = 4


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
    families, words = max(ceil_div(vocabulary, _WARP), _FEWEST_FAMILIES), ceil_div(rows, _SEGMENT * _WARP)
    sizes = tuple(map(Int, (rows, vocabulary, padding_index, families, words)))
    tiling, chunks = _tiling(dtype, width), ceil_div(width, CHUNK)
    threads = tiling.block_warps * _WARP
    defines = {name.upper(): value for name, value in tiling._asdict().items()}
    defines |= {"WIDTH": width, "SEGMENT": _SEGMENT, "DROPS": int(dropout.rate > 0)}

    def run(entry: str, blocks: Size, args: Sequence[Any], reference: Callable[..., None]) -> Tensor:
        variant = kernel("embedding/table_gradient.cu", entry, dtype, **defines)
        return backend.run(Call(variant, (blocks,), threads, args, reference))[0]

    columns = _WARP * (1 + words)
    vectors = families * columns // 4
    marks = run("clear_marks", ceil_div(vectors, threads), (Out((families, columns), "int32"), Int(vectors)), _clear)
    marks = run("mark_rows", ceil_div(rows, threads), (ids, InOut(marks), *sizes), _mark)

    family_blocks = ceil_div(chunks, _WARP * tiling.lane_chunks) * _WARP // tiling.block_warps
    blocks = tiling.groups * ceil_div(chunks, tiling.group_chunks) + families * family_blocks
    gradient = InOut(table.gradient) if table.filled else Out((vocabulary, width), dtype, table.gradient)
    args = (
        *(d_y, ids, marks, gradient, *sizes, Int(_COMMON_ROWS + rows // _COMMON_SHARE), Int(int(table.filled))),
        *(float(scale), *dropout.args()),
    )
    table.gradient, table.filled = run("sum_rows", blocks, args, _sum), True


def _tiling(dtype: str, width: int) -> _Tiling:
    # With fewer registers the compiler puts loads off until they are needed.
    lane_chunks = next((count for count in (1, 2) if width <= count * _WARP * CHUNK), 4)
    return _Tiling(lane_chunks, min_blocks=4 if dtype == "float32" else 6)


def _clear(marks: Any, vectors: int) -> None:
    marks[...] = 0


def _counted_rows(ids: Any, vocabulary: int, padding_index: int) -> Any:
    return np.flatnonzero((ids >= 0) & (ids < vocabulary) & (ids != padding_index))


def _mark(ids: Any, marks: Any, rows: int, vocabulary: int, padding_index: int, families: int, words: int) -> None:
    counted = _counted_rows(ids, vocabulary, padding_index)
    (member, family), (word, bit) = np.divmod(ids[counted], families), np.divmod(counted // _SEGMENT, _WARP)
    np.add.at(marks, (family, member), 1)
    np.bitwise_or.at(marks, (family, _WARP + member * words + word), (1 << bit).astype(np.int32))


def _sum(
    d_y: Any,
    ids: Any,
    marks: Any,
    gradient: Any,
    rows: int,
    vocabulary: int,
    padding_index: int,
    families: int,
    words: int,
    most_common: int,
    filled: int,
    scale: float,
    seed: Any,
    site: int,
    rate: float,
) -> None:
    if not filled:
        gradient[...] = 0
    counted = _counted_rows(ids, vocabulary, padding_index)
    if len(counted):
        order = counted[np.argsort(ids[counted], kind="stable")]
        distinct, starts = np.unique(ids[order], return_index=True)
        terms = d_y * dropout_factors(d_y, seed, site, rate)
        gradient[distinct] += scale * np.add.reduceat(terms[order], starts, axis=0)
