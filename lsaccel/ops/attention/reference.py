"""The attention kernels in NumPy. Sentences of like size are padded and computed together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lsaccel.ops.attention.relative_bias import Buckets
from lsaccel.ops.column_sum import write_partials
from lsaccel.ops.random import drop_threshold, keep_scale, philox

_MOST_SCORES = 1 << 22  # in one batch, unless a single sentence has more


class Scoring(NamedTuple):
    """What the kernels are compiled to know of the scores."""

    scale: float
    buckets: Buckets | None = None
    cached: bool = False  # a query's position is that of its last key


class _Batch(NamedTuple):
    """The rows of a batch of sentences. Padding repeats a sentence's first row, which is never junk."""

    rows: np.ndarray  # [sentences, length]
    real: np.ndarray  # [sentences, length]

    def gather(self, matrix: np.ndarray, start: int, heads: int, size: int) -> np.ndarray:
        """Columns from `start` on, as `[sentences, heads, length, size]`."""
        rows = matrix[self.rows, start : start + heads * size]
        return rows.reshape(*self.rows.shape, heads, size).transpose(0, 2, 1, 3)

    def scatter(self, matrix: np.ndarray, start: int, values: np.ndarray) -> None:
        width = values.shape[1] * values.shape[3]
        rows = values.transpose(0, 2, 1, 3)[self.real]
        matrix[self.rows[self.real], start : start + width] = rows.reshape(-1, width)


def _padded(starts: np.ndarray, counts: np.ndarray) -> _Batch:
    steps = np.arange(counts.max())
    real = steps < counts[:, None]
    return _Batch(starts[:, None] + steps * real, real)


def _batches(spans: np.ndarray, heads: int) -> Iterator[tuple[_Batch, _Batch, np.ndarray]]:
    """Yields queries, keys and which pairs attend. A sentence is a run of overlapping spans."""
    rows = np.flatnonzero(spans[:, 1] > spans[:, 0])
    if not rows.size:
        return
    rows = rows[np.argsort(spans[rows, 0], kind="stable")]
    begins, reach = spans[rows, 0], np.maximum.accumulate(spans[rows, 1])
    firsts = np.flatnonzero(np.concatenate([[True], begins[1:] >= reach[:-1]]))
    query_counts = np.diff(firsts, append=rows.size)
    key_counts = reach[firsts + query_counts - 1] - begins[firsts]
    longest = np.maximum(query_counts, key_counts).astype(np.int64)
    size_classes = np.ceil(np.log2(np.maximum(longest, 8)))
    for size_class in np.unique(size_classes):
        alike = np.flatnonzero(size_classes == size_class)
        step = max(1, _MOST_SCORES // (heads * int(longest[alike].max()) ** 2))
        for start in range(0, alike.size, step):
            chosen = alike[start : start + step]
            places = _padded(firsts[chosen], query_counts[chosen])
            queries = _Batch(rows[places.rows], places.real)
            keys = _padded(begins[firsts[chosen]], key_counts[chosen])
            span, key = spans[queries.rows][:, :, None], keys.rows[:, None]
            attends = (key >= span[..., 0]) & (key < span[..., 1]) & keys.real[:, None]
            yield queries, keys, attends[:, None]


def _words(seed: np.ndarray, site: int, heads: int, rows: np.ndarray, which: int) -> np.ndarray:
    counters = (np.arange(heads, dtype=np.int64)[:, None] << 32) | rows[:, None]
    return philox(seed, site, counters.ravel())[:, which].reshape(counters.shape) | np.uint32(1)


def kept(seed: np.ndarray, site: int, rate: float, heads: int, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The dropout mask `[sentences, heads, queries, keys]` of attention.cuh, for rows `[sentences, length]`."""
    limit = np.uint32(min(drop_threshold(rate) << 16, 0xFFFFFFFF))
    return _words(seed, site, heads, queries, 0)[..., None] * _words(seed, site, heads, keys, 1)[..., None, :] > limit


def _factors(seed: np.ndarray | None, site: int, rate: float, like: np.ndarray, queries: _Batch, keys: _Batch) -> Any:
    if seed is None:
        return 1.0
    return kept(seed, site, rate, like.shape[1], queries.rows, keys.rows) * like.dtype.type(keep_scale(rate))


def _buckets(scoring: Scoring, spans: np.ndarray, queries: _Batch, keys: _Batch) -> np.ndarray | None:
    """`[sentences, queries, keys]`, or None without a position bias."""
    if scoring.buckets is None:
        return None
    positions = spans[queries.rows, 1] - 1 if scoring.cached else queries.rows
    return scoring.buckets.of(keys.rows[:, None] - positions[..., None])


def _scores(
    q: np.ndarray,
    k: np.ndarray,
    attends: np.ndarray,
    scale: float,
    table: np.ndarray | None,
    buckets: np.ndarray | None,
) -> np.ndarray:
    scores = q @ k.swapaxes(2, 3)
    scores *= scale
    if table is not None:
        scores += table[buckets].transpose(0, 3, 1, 2)
    np.copyto(scores, -np.inf, where=~attends)
    return scores


@np.errstate(invalid="ignore", over="ignore")
def forward(
    scoring: Scoring,
    q: np.ndarray,
    kv: np.ndarray,
    key_spans: np.ndarray,
    out: np.ndarray,
    log_sum_exp: np.ndarray,
    kv_start: int,
    heads: int,
    seed: np.ndarray | None,
    site: int,
    rate: float,
    _queries: int,
    _q_stride: int,
    _kv_stride: int,
    bias_table: np.ndarray | None,
    *_queue: np.ndarray,
) -> None:
    width = out.shape[1]
    size = width // heads
    out[...] = 0
    log_sum_exp[...] = 0
    for queries, keys, attends in _batches(key_spans, heads):
        query, key = queries.gather(q, 0, heads, size), keys.gather(kv, kv_start, heads, size)
        weights = _scores(query, key, attends, scoring.scale, bias_table, _buckets(scoring, key_spans, queries, keys))
        peak = weights.max(axis=3, keepdims=True)
        weights -= peak
        np.exp(weights, out=weights)
        total = weights.sum(axis=3, keepdims=True)
        weights *= _factors(seed, site, rate, weights, queries, keys)
        queries.scatter(out, 0, weights @ keys.gather(kv, kv_start + width, heads, size) / total)
        queries.scatter(log_sum_exp.T, 0, peak + np.log(total))


@np.errstate(invalid="ignore", over="ignore")
def backward(
    scoring: Scoring,
    d_out: np.ndarray,
    q: np.ndarray,
    kv: np.ndarray,
    out: np.ndarray,
    log_sum_exp: np.ndarray,
    key_spans: np.ndarray,
    _query_spans: np.ndarray,
    d_q: np.ndarray,
    d_kv: np.ndarray | None,
    d_q_sums: np.ndarray | None,
    kv_start: int,
    heads: int,
    seed: np.ndarray | None,
    site: int,
    rate: float,
    _queries: int,
    _keys: int,
    _q_stride: int,
    _kv_stride: int,
    _packed: int,
    bias_table: np.ndarray | None,
    bias_sums: np.ndarray | None,
    *_facts_and_queue: np.ndarray,
) -> None:
    width = out.shape[1]
    size = width // heads
    d_kv = d_q if d_kv is None else d_kv
    d_q[:, :width] = 0
    if bias_sums is not None:
        bias_sums[...] = 0
    d_kv[:, kv_start : kv_start + 2 * width] = 0
    for queries, keys, attends in _batches(key_spans, heads):
        query, d_result, result = (queries.gather(matrix, 0, heads, size) for matrix in (q, d_out, out))
        key, value = (keys.gather(kv, start, heads, size) for start in (kv_start, kv_start + width))
        buckets = _buckets(scoring, key_spans, queries, keys)
        weights = _scores(query, key, attends & queries.real[:, None, :, None], scoring.scale, bias_table, buckets)
        weights -= queries.gather(log_sum_exp.T, 0, heads, 1)
        np.exp(weights, out=weights)
        factors = _factors(seed, site, rate, weights, queries, keys)
        d_scores = d_result @ value.swapaxes(2, 3)
        d_scores *= factors
        d_scores -= np.einsum("shqd,shqd->shq", d_result, result)[..., None]
        d_scores *= weights
        if bias_sums is not None and buckets is not None:
            columns = buckets[:, None] * heads + np.arange(heads)[:, None, None]
            bias_sums[0] += np.bincount(columns.ravel(), d_scores.ravel(), bias_sums.shape[1])
        d_scores *= scoring.scale
        weights *= factors
        queries.scatter(d_q, 0, d_scores @ key)
        keys.scatter(d_kv, kv_start, d_scores.swapaxes(2, 3) @ query)
        keys.scatter(d_kv, kv_start + width, weights.swapaxes(2, 3) @ d_result)
    if d_q_sums is not None:
        write_partials(d_q_sums, d_q)


@np.errstate(invalid="ignore", over="ignore")
def query_facts(
    d_out: np.ndarray,
    out: np.ndarray,
    log_sum_exp: np.ndarray,
    facts: np.ndarray,
    heads: int,
    seed: np.ndarray | None,
    site: int,
    rate: float,
    queries: int,
) -> None:
    """`QueryFacts` of attention/strips.cuh, as `[queries, heads, 4]`."""
    facts[...] = 0
    facts[..., 0] = log_sum_exp.T / np.log(2)
    facts[..., 1] = (d_out * out).reshape(queries, heads, out.shape[1] // heads).sum(axis=2) * (1 - rate)
    facts.view(np.uint32)[..., 2] = 1 if seed is None else _words(seed, site, heads, np.arange(queries)[None], 0)[0].T
