"""Attention for one new token a row.

The cache is only ever appended to. A hypothesis reaches its keys and values through its line of the ancestry
table, so reordering hypotheses copies integers and never the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lsaccel.ops.attention import Heads, RelativeBias
from lsaccel.ops.attention.launch import scoring_defines
from lsaccel.ops.attention.relative_bias import Buckets
from lsaccel.ops.contract import (
    CHUNK,
    Backend,
    Call,
    InOut,
    Int,
    Out,
    Tensor,
    ceil_div,
    expect,
    kernel,
    lanes_for,
    wide,
)

_THREADS = 256
_BUSY_THREADS = 1024  # on each multiprocessor; with fewer, several groups of lanes share a query


def decode_self_attention(
    backend: Backend,
    qkv: Tensor,
    cache: Tensor,
    index: Tensor,
    parents: Tensor,
    entries: Tensor,
    ancestry: Tensor,
    heads: Heads,
    position_bias: RelativeBias | None = None,
) -> Tensor:
    """Stores each row's key and value in `cache [entries, 2 * width]`, and attends to its hypothesis' tokens."""
    rows, dtype = backend.shape(qkv)[0], backend.dtype(qkv)
    expect(backend, "qkv", qkv, (rows, 3 * heads.width), dtype)
    expect(backend, "the cache", cache, (None, 2 * heads.width), dtype)
    expect(backend, "parents", parents, (rows,), "int32")
    expect(backend, "entries", entries, (rows,), "int32")
    expect(backend, "the ancestry table", ancestry, (2, None, None), "int32")
    bias, buckets = (None, None) if position_bias is None else (position_bias.table.value, position_bias.buckets())
    expect(backend, "the position bias", bias, (None, heads.count), dtype)
    sizes = (rows, heads.count, *backend.shape(ancestry)[1:])
    args = (qkv, InOut(cache), index, parents, entries, ancestry, bias, Out((rows, heads.width), dtype))
    reference = functools.partial(_self_reference, heads.score_scale, buckets)
    return _run(backend, "decode_self_attention", heads, buckets, True, (*args, *map(Int, sizes)), reference)[1]


def decode_cross_attention(
    backend: Backend,
    q: Tensor,
    memory_kv: Tensor,
    sources: Tensor,
    heads: Heads,
    kv_start: int = 0,
    scores: Tensor | None = None,
) -> Tensor:
    """Attends to the rows `sources [rows, 2]` of `memory_kv`, and leaves the scores in `scores [rows, heads, keys]`."""
    rows, dtype, stride = backend.shape(q)[0], backend.dtype(q), backend.shape(memory_kv)[1]
    expect(backend, "q", q, (rows, heads.width), dtype)
    expect(backend, "the source's keys and values", memory_kv, (None, None), dtype)
    expect(backend, "sources", sources, (rows, 2), "int32")
    expect(backend, "scores", scores, (rows, heads.count, None), wide(dtype))
    if not 0 <= kv_start <= stride - 2 * heads.width:
        raise ValueError(f"keys and values from column {kv_start} do not fit in {stride} columns")
    sizes = (rows, heads.count, stride, kv_start, 0 if scores is None else backend.shape(scores)[2])
    args = (q, memory_kv, sources, Out((rows, heads.width), dtype), None if scores is None else InOut(scores))
    aligned = stride % CHUNK == kv_start % CHUNK == 0
    reference = functools.partial(_cross_reference, heads.score_scale)
    return _run(backend, "decode_cross_attention", heads, None, aligned, (*args, *map(Int, sizes)), reference)[0]


def _run(
    backend: Backend,
    entry: str,
    heads: Heads,
    buckets: Buckets | None,
    aligned: bool,
    args: tuple[Any, ...],
    reference: Callable[..., None],
) -> list[Tensor]:
    rows, dtype = backend.shape(args[0])[0], backend.dtype(args[0])
    lanes = lanes_for(heads.size)
    splits = _THREADS // lanes
    while splits > 1 and rows * heads.count * splits * lanes > _BUSY_THREADS * backend.device.multiprocessors:
        splits //= 2
    defines = {
        "HEAD_SIZE": heads.size,
        "WHOLE_CHUNKS": int(aligned and heads.size % CHUNK == 0),
        "KEY_LANES": lanes,
    }
    variant = kernel(
        "decoding/attention.cu", entry, dtype, THREADS=_THREADS, **defines, **scoring_defines(heads.scale, buckets)
    )
    grid = (heads.count, ceil_div(rows * splits * lanes, _THREADS))
    return backend.run(Call(variant, grid, _THREADS, (*args, Int(splits)), reference))


def _attend(q: Any, kv: Any, seen: Any, heads: int, scale: float, bias: Any = 0.0) -> tuple[Any, Any]:
    """The output and the scores of `q [rows, width]` over `kv [rows, keys, 2 * width]`, where `seen [rows, keys]`."""
    (rows, width), count = q.shape, seen.shape[1]
    kv[~seen] = 0
    keys, values = kv.reshape(rows, count, 2, heads, width // heads).transpose(2, 0, 3, 1, 4)
    with np.errstate(invalid="ignore", over="ignore"):
        scores = (keys @ q.reshape(rows, heads, width // heads, 1))[..., 0] * scale + bias
        masked = np.where(seen[:, None], scores, -np.inf)
        weights = np.exp(masked - masked.max(axis=2, keepdims=True, initial=np.finfo(q.dtype).min))
        total = weights.sum(axis=2, keepdims=True)
        out = (weights / np.where(total == 0, 1, total))[:, :, None] @ values
    return out.reshape(rows, width), scores


def _self_reference(
    scale: float,
    buckets: Buckets | None,
    qkv: Any,
    cache: Any,
    index: Any,
    parents: Any,
    entries: Any,
    ancestry: Any,
    bias: Any,
    out: Any,
    rows: int,
    heads: int,
    most_rows: int,
    steps: int,
    splits: int,
) -> None:
    last, width, live = int(index[0]), out.shape[1], np.flatnonzero(parents >= 0)
    cache[entries[entries >= 0]] = qkv[entries >= 0, width:]
    lines = ancestry[last % 2, live, : last + 1]
    by_key = 0.0 if buckets is None else bias[buckets.of(np.arange(-last, 1))].T
    out[...] = 0
    out[live] = _attend(qkv[live, :width], cache[lines], lines >= 0, heads, scale, by_key)[0]


def _cross_reference(
    scale: float,
    q: Any,
    memory: Any,
    sources: Any,
    out: Any,
    scores: Any,
    rows: int,
    heads: int,
    stride: int,
    kv_start: int,
    most_keys: int,
    splits: int,
) -> None:
    keys = sources[:, :1] + np.arange((sources[:, 1] - sources[:, 0]).max())
    seen = keys < sources[:, 1:]
    kv = memory[:, kv_start : kv_start + 2 * q.shape[1]][np.where(seen, keys, 0)]
    out[...], found = _attend(q, kv, seen, heads, scale)
    if scores is not None:
        np.copyto(scores[:, :, : seen.shape[1]], found, where=seen[:, None])
