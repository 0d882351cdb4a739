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
    keys, queries = _run(backend, bounds, bounds, rows, causal, keys=True, queries=True)
    return Spans(keys, queries, long=long)


def cross_spans(
    backend: Backend, bounds: Tensor, rows: Size, source_bounds: Tensor, source_rows: Size, long: bool = False
) -> Spans:
    (keys,) = _run(backend, bounds, source_bounds, rows, False, keys=True)
    (queries,) = _run(backend, source_bounds, bounds, source_rows, False, queries=True)
    return Spans(keys, queries, long=long)


def decoding_spans(backend: Backend, bounds: Tensor, rows: Size, key_bounds: Tensor, causal: bool) -> Spans:
    """Spans over a cache, with no backward pass. With `causal`, the rows stand at the last positions of the keys."""
    (keys,) = _run(backend, bounds, key_bounds, rows, causal, keys=True)
    return Spans(keys, None, decoding=True)


def _run(
    backend: Backend, own: Tensor, other: Tensor, rows: Size, causal: bool, keys: bool = False, queries: bool = False
) -> list[Tensor]:
    sentences = backend.shape(own)[0]
    expect(backend, "the bounds", own, (None, 4), "int32")
    expect(backend, "the other side's bounds", other, (sentences, 4), "int32")
    outputs = [Out((rows, 2), "int32") if wanted else None for wanted in (keys, queries)]
    args = (own, other, *outputs, Int(sentences), Int(rows), Int(int(causal)))
    entry = Kernel("packing/spans.cu", "row_spans", (("THREADS", _THREADS),))
    return backend.run(Call(entry, (ceil_div(rows, _THREADS),), _THREADS, args, _reference))


def _reference(own: Any, other: Any, keys: Any, queries: Any, sentences: int, rows: int, causal: int) -> None:
    row, unused = np.arange(rows), np.full((1, 4), NO_SENTENCE)
    sentence = np.searchsorted(own[:, 1], row, side="right")
    begin, end, first_key, end_key = np.concatenate([own, unused])[sentence].T
    there = np.concatenate([other, unused])[sentence]
    same_position = there[:, 1] - (end - row)
    if causal:
        there[:, 3] = np.clip(same_position + 1, there[:, 2], there[:, 3])
        there[:, 0] = np.clip(same_position, there[:, 0], there[:, 1])
    if keys is not None:
        keys[...] = there[:, 2:] * (begin <= row)[:, None]
    if queries is not None:
        queries[...] = there[:, :2] * ((first_key <= row) & (row < end_key))[:, None]
