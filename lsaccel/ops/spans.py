"""Attention's spans, from the bounds of each sentence.

Bounds are int32 `[sentences, 4]`, in order: a sentence's first row, the row after its last, and the same two for those
of its rows that are keys. A row in no sentence is filler, and gets empty spans.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.attention import Spans
from lsaccel.ops.contract import Backend, Call, Int, Out, Size, Tensor, ceil_div, expect

NO_SENTENCE = 2**31 - 1  # fills the bounds that a batch does not use
_THREADS = 128


def self_spans(backend: Backend, bounds: Tensor, rows: Size, causal: bool, long: bool = False) -> Spans:
    keys, queries = _run(backend, bounds, rows, bounds, rows, causal)
    return Spans(keys, queries, long=long)


def cross_spans(
    backend: Backend, bounds: Tensor, rows: Size, source_bounds: Tensor, source_rows: Size, long: bool = False
) -> Spans:
    keys, queries = _run(backend, bounds, rows, source_bounds, source_rows, False)
    return Spans(keys, queries, long=long)


def decoding_spans(backend: Backend, bounds: Tensor, rows: Size, key_bounds: Tensor, causal: bool) -> Spans:
    """Spans over a cache, with no backward pass. With `causal`, the rows stand at the last positions of the keys."""
    (keys,) = _run(backend, bounds, rows, key_bounds, None, causal)
    return Spans(keys, None, decoding=True)


def _run(
    backend: Backend, bounds: Tensor, rows: Size, key_bounds: Tensor, key_rows: Size | None, causal: bool
) -> list[Tensor]:
    """Without `key_rows`, it makes only the queries' spans."""
    sentences = backend.shape(bounds)[0]
    expect(backend, "the bounds", bounds, (None, 4), "int32")
    expect(backend, "the other side's bounds", key_bounds, (sentences, 4), "int32")
    outputs = Out((rows, 2), "int32"), None if key_rows is None else Out((key_rows, 2), "int32")
    key_rows = 0 if key_rows is None else key_rows
    args = (bounds, key_bounds, *outputs, *map(Int, (sentences, rows, key_rows, int(causal))))
    entry = Kernel("packing/spans.cu", "row_spans", (("THREADS", _THREADS),))
    most_rows = rows + key_rows - backend.minimum(rows, key_rows)
    grid = ceil_div(most_rows, _THREADS), 1 if outputs[1] is None else 2
    return backend.run(Call(entry, grid, _THREADS, args, _reference))


def _reference(
    bounds: Any, key_bounds: Any, keys: Any, queries: Any, sentences: int, rows: int, key_rows: int, causal: int
) -> None:
    row, here, there = _sentences_of(rows, bounds, key_bounds, causal)
    keys[...] = there[:, 2:] * (here[:, 0] <= row)[:, None]
    if queries is not None:
        row, here, there = _sentences_of(key_rows, key_bounds, bounds, causal)
        queries[...] = there[:, :2] * ((here[:, 2] <= row) & (row < here[:, 3]))[:, None]


def _sentences_of(rows: int, own: Any, other: Any, causal: int) -> tuple[Any, Any, Any]:
    """Each row, its sentence's bounds, and those on the other side, cut to what `causal` allows."""
    row, unused = np.arange(rows), np.full((1, 4), NO_SENTENCE)
    sentence = np.searchsorted(own[:, 1], row, side="right")
    here, there = (np.concatenate([bounds, unused])[sentence] for bounds in (own, other))
    same_position = there[:, 1] - (here[:, 1] - row)
    if causal:
        there[:, 3] = np.clip(same_position + 1, there[:, 2], there[:, 3])
        there[:, 0] = np.clip(same_position, there[:, 0], there[:, 1])
    return row, here, there
