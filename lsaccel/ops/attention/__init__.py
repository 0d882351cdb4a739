"""Fused attention over packed rows: `out = dropout(softmax(scale Q K^T + bias)) V` for each head.

Each query names the rows of keys that it attends to, which covers packed sentences, causal and cross
attention, padding and decoding caches. Launches depend on row counts alone, so a CUDA graph can be
replayed with other spans.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lsaccel.ops.attention import reference
from lsaccel.ops.attention.launch import Launch, Problem, backward_launch, forward_launch
from lsaccel.ops.attention.relative_bias import RelativeBias
from lsaccel.ops.column_sum import add_column_sums, add_partials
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
    expect,
    value_of,
    wide,
)
from lsaccel.ops.counter import new_counter

_LONG_KEYS = 256  # that a query sees


class Spans(NamedTuple):
    """Who attends to whom.

    An empty span (`begin == end`) gives zeros, forward and backward, whatever its row holds.
    """

    keys: Tensor  # int32 [queries, 2]: the rows [begin, end) of keys that each query attends to
    queries: Tensor | None  # int32 [keys, 2]: the query rows that attend to each key; None for inference only
    decoding: bool = False  # about one query a sentence, over a cache
    long: bool = False  # `are_long` holds; like `decoding`, it only picks the faster kernel


def are_long(queries: Size | float, keys: Size | float, causal: bool = False) -> bool:
    """Whether the kernels for long sequences win on sentences of about these lengths. Symbolic ones count as short."""
    least = _LONG_KEYS * (2 if causal else 1)
    return all(isinstance(length, int | float) and length >= least for length in (queries, keys))


class Heads(NamedTuple):
    count: int  # type: ignore[assignment]
    size: int
    scale: float | None = None  # of the scores, if not 1 / sqrt(size)

    @property
    def score_scale(self) -> float:
        return self.size**-0.5 if self.scale is None else self.scale

    @property
    def width(self) -> int:
        return self.count * self.size


# Makes a launch from its arguments and its reference, and returns its results. `ops.fp8.attention` has its own.
Run = Callable[[Backend, Launch, Sequence[Any], Callable[..., None]], list[Tensor]]


def run_launch(backend: Backend, launch: Launch, args: Sequence[Any], function: Callable[..., None]) -> list[Tensor]:
    call = Call(launch.kernel, launch.grid, launch.block, args, function, launch.shared_memory)
    if not launch.queued:
        return backend.run(call)
    return backend.run(call._replace(args=(*args, InOut(new_counter(backend)))))[:-1]


def attention_forward(
    backend: Backend,
    q: Tensor,
    kv: Tensor | None,
    spans: Spans,
    heads: Heads,
    dropout: Dropout = NO_DROPOUT,
    kv_start: int = 0,
    position_bias: RelativeBias | None = None,
    run: Run = run_launch,
) -> tuple[Tensor, ...]:
    """Returns `out [queries, width]` and `log_sum_exp [heads, queries]`.

    With `kv=None`, `q` is `[tokens, 3 * width]` and holds Q, K and V. Otherwise Q is the first `width`
    columns of `q`, K is the `width` columns of `kv` from `kv_start`, and V is the next `width`.

    `position_bias` is for self-attention. A separate `kv` is then a cache, where a query's own key ends its span.
    """
    cached = kv is not None and position_bias is not None
    kv, kv_start = _checked_keys(backend, q, kv, spans, heads, kv_start)
    dtype, (queries, q_stride), kv_stride = backend.dtype(q), backend.shape(q), backend.shape(kv)[1]
    problem = _problem(backend, q, kv, spans, heads, dropout, kv_start, position_bias)._replace(cached=cached)
    launch = forward_launch(backend, problem)
    args = (
        *(q, kv, spans.keys, Out((queries, heads.width), dtype), Out((heads.count, queries), wide(dtype))),
        *(Int(kv_start), Int(heads.count), *dropout.args()),
        *map(Int, (queries, q_stride, kv_stride)),
        None if position_bias is None else position_bias.table.value,
    )
    forward = functools.partial(reference.forward, reference.Scoring(heads.score_scale, problem.buckets, cached))
    return tuple(run(backend, launch, args, forward))


def attention_backward(
    backend: Backend,
    d_out: Tensor,
    q: Tensor,
    kv: Tensor | None,
    out: Tensor,
    log_sum_exp: Tensor,
    spans: Spans,
    heads: Heads,
    dropout: Dropout = NO_DROPOUT,
    kv_start: int = 0,
    d_kv: Tensor | None = None,
    q_bias: Parameter | None = None,
    position_bias: RelativeBias | None = None,
    run: Run = run_launch,
) -> tuple[Tensor, Tensor | None]:
    """Returns `d_q` and `d_kv`. With `kv=None`, `d_q` is the one packed gradient and `d_kv` is `None`.

    Otherwise `d_q` is `[queries, width]`, and the columns of K and V are overwritten in the given
    `d_kv`, which may be left out when `kv` has no other columns. The column sums of `d_q` are added
    to the gradient of `q_bias`, the bias of the projection that made `q`. The table of `position_bias` gets
    its gradient too.
    """
    packed = kv is None
    if position_bias is not None and not packed:
        raise ValueError("a position bias has a gradient only for packed Q, K and V")
    kv, kv_start = _checked_keys(backend, q, kv, spans, heads, kv_start)
    dtype, (queries, q_stride), (keys, kv_stride) = backend.dtype(q), backend.shape(q), backend.shape(kv)
    if spans.queries is None:
        raise ValueError("attention's backward pass needs the spans of queries as well as those of keys")
    expect(backend, "the spans of queries", spans.queries, (keys, 2), "int32")
    expect(backend, "d_out", d_out, (queries, heads.width), dtype)
    expect(backend, "out", out, (queries, heads.width), dtype)
    expect(backend, "log_sum_exp", log_sum_exp, (heads.count, queries), wide(dtype))
    expect(backend, "d_kv", d_kv, (keys, kv_stride), dtype)
    d_kv_arg: Out | InOut | None
    if packed:
        if d_kv is not None:
            raise ValueError("packed Q, K and V have one gradient, so d_kv must be None")
        d_kv_arg = None
    elif d_kv is not None:
        d_kv_arg = InOut(d_kv)
    elif kv_stride == 2 * heads.width:
        d_kv_arg = Out((keys, kv_stride), dtype)
    else:
        raise ValueError("kv has columns besides K and V, so d_kv must be given")

    problem = _problem(backend, q, kv, spans, heads, dropout, kv_start, position_bias)
    launch = backward_launch(backend, problem)
    table = None if position_bias is None else position_bias.table
    bias_sums = None
    if table is not None and table.trainable:
        bias_sums = Out((launch.bias_tiles, math.prod(backend.shape(table.value))), wide(dtype))
    d_q_width = q_stride if packed else heads.width
    summed = q_bias is not None and q_bias.trainable and launch.query_tiles is not None
    args = [
        *(d_out, q, kv, out, log_sum_exp, spans.keys, spans.queries, Out((queries, d_q_width), dtype), d_kv_arg),
        Out((launch.query_tiles, d_q_width), "float32") if summed else None,
        *(Int(kv_start), Int(heads.count), *dropout.args()),
        *map(Int, (queries, keys, q_stride, kv_stride, packed)),
        *(value_of(table), bias_sums),
    ]
    if launch.preparation is not None:
        args.append(_query_facts(backend, launch.preparation, d_out, out, log_sum_exp, dropout))
    backward = functools.partial(reference.backward, reference.Scoring(heads.score_scale, problem.buckets))
    d_q, *others = run(backend, launch, args, backward)
    if bias_sums is not None:
        add_partials(backend, others.pop(), [table])
    if summed:
        add_partials(backend, others[-1], [q_bias])
    else:
        add_column_sums(backend, d_q, q_bias)
    return d_q, None if packed else others[0]


def _query_facts(
    backend: Backend, launch: Launch, d_out: Tensor, out: Tensor, log_sum_exp: Tensor, dropout: Dropout
) -> Tensor:
    heads, queries = backend.shape(log_sum_exp)
    args = (d_out, out, log_sum_exp, Out((queries, heads, 4), "float32"), Int(heads), *dropout.args(), Int(queries))
    return run_launch(backend, launch, args, reference.query_facts)[0]


def _checked_keys(
    backend: Backend, q: Tensor, kv: Tensor | None, spans: Spans, heads: Heads, kv_start: int
) -> tuple[Tensor, int]:
    """The tensor that holds K and V, and K's first column."""
    if heads.count < 1 or heads.size < 1:
        raise ValueError(f"attention needs at least one head of at least one element, but got {heads}")
    if not 0 < heads.score_scale < math.inf:
        raise ValueError(f"the scale of attention's scores must be positive and finite, but is {heads.scale}")
    expect(backend, "q", q, (None, 3 * heads.width if kv is None else None), backend.dtype(q))
    expect(backend, "kv", kv, (None, None), backend.dtype(q))
    queries, q_stride = backend.shape(q)
    expect(backend, "the spans of keys", spans.keys, (queries, 2), "int32")
    if kv is None:
        if kv_start:
            raise ValueError("kv_start has no meaning for packed Q, K and V")
        return q, heads.width
    if q_stride < heads.width:
        raise ValueError(f"q must have at least {heads.width} columns, but has {q_stride}")
    if not 0 <= kv_start <= backend.shape(kv)[1] - 2 * heads.width:
        raise ValueError(
            f"K and V need columns {kv_start} to {kv_start + 2 * heads.width}, but kv has {backend.shape(kv)[1]}"
        )
    return kv, kv_start


def _problem(
    backend: Backend,
    q: Tensor,
    kv: Tensor,
    spans: Spans,
    heads: Heads,
    dropout: Dropout,
    kv_start: int,
    position_bias: RelativeBias | None,
) -> Problem:
    if position_bias is not None:
        expect(backend, "the position bias's table", position_bias.table.value, (None, heads.count), backend.dtype(q))
    (queries, q_stride), (keys, kv_stride) = backend.shape(q), backend.shape(kv)
    aligned = all(columns % CHUNK == 0 for columns in (heads.size, q_stride, kv_stride, kv_start))
    return Problem(
        *(backend.dtype(q), heads.count, heads.size, aligned, queries, keys, spans.decoding, spans.long),
        dropout=dropout.rate > 0,
        scale=None if heads.score_scale == heads.size**-0.5 else heads.scale,  # the usual scale has one compilation
        buckets=None if position_bias is None else position_bias.buckets(),
        cached=False,
    )
