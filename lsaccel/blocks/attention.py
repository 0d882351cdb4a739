"""Self-attention and cross-attention as sublayers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lsaccel.blocks.decoding import Room, StateShape, Step
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.sublayer import Context, Place, Saved, Sublayer
from lsaccel.ops.attention import Heads, RelativeBias, Spans, attention_backward, attention_forward
from lsaccel.ops.contract import Backend, Dropout, Tensor
from lsaccel.ops.decoding.attention import decode_cross_attention, decode_self_attention
from lsaccel.ops.fp8.attention import backward_in_fp8, forward_in_fp8, writes_fp8
from lsaccel.ops.fp8.cast import Factors
from lsaccel.ops.fp8.kv_gradient import KvGradient
from lsaccel.ops.layer_norm import Norm


class SelfAttention(NamedTuple):
    qkv: Linear
    output: Linear
    heads: Heads
    norm: Norm
    dropout: float = 0.0
    attention_dropout: float = 0.0
    position_bias: RelativeBias | None = None

    @property
    def input(self) -> Linear:
        return self.qkv

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        assert context.spans is not None
        dropout = context.dropout(self.attention_dropout, place.site)
        return _forward(self, backend, x, None, context.spans, dropout, position_bias=self.position_bias)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        assert context.spans is not None
        operands = None, context.spans, context.dropout(self.attention_dropout, place.site)
        return _backward(self, backend, d_branch, saved, *operands, position_bias=self.position_bias)[0]

    def state_shapes(self, room: Room, dtype: str) -> Sequence[StateShape]:
        return [((room.entries, 2 * self.heads.width), dtype)]

    def decode(self, backend: Backend, x: Tensor, state: Sequence[Tensor], step: Step) -> Tensor:
        qkv, history = self.qkv.forward(backend, x), (step.index, step.parents, step.entries, step.ancestry)
        attended = decode_self_attention(backend, qkv, state[0], *history, self.heads, self.position_bias)
        return self.output.without_bias().forward(backend, attended)


class CrossAttention(NamedTuple):
    query: Linear
    output: Linear
    heads: Heads
    norm: Norm
    dropout: float = 0.0
    attention_dropout: float = 0.0
    kv_start: int = 0  # the first column of its keys in `Context.memory_kv`, which `with_kv_starts` sets

    @property
    def input(self) -> Linear:
        return self.query

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        assert context.cross_spans is not None and context.memory_kv is not None
        dropout = context.dropout(self.attention_dropout, place.site)
        return _forward(self, backend, x, context.memory_kv, context.cross_spans, dropout, kv_start=self.kv_start)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        assert context.cross_spans is not None
        operands = context.memory_kv, context.cross_spans, context.dropout(self.attention_dropout, place.site)
        d_x, d_kv = _backward(
            self, backend, d_branch, saved, *operands, context.fp8_kv, kv_start=self.kv_start, d_kv=context.d_memory_kv
        )
        if context.fp8_kv is None:
            context.d_memory_kv = d_kv
        return d_x

    def state_shapes(self, room: Room, dtype: str) -> Sequence[StateShape]:
        return []

    def decode(self, backend: Backend, x: Tensor, state: Sequence[Tensor], step: Step) -> Tensor:
        q = self.query.forward(backend, x)
        attended = decode_cross_attention(
            backend, q, step.memory_kv, step.sources, self.heads, self.kv_start, step.scores
        )
        return self.output.without_bias().forward(backend, attended)


Attention = SelfAttention | CrossAttention


def with_kv_starts(layers: Sequence[Sequence[Sublayer]]) -> list[Sequence[Sublayer]]:
    """Tells each cross-attention where its keys and values lie, if `Stack.memory` makes them in the layers' order."""
    placed: list[Sequence[Sublayer]] = []
    start = 0
    for layer in layers:
        placed.append(sublayers := list(layer))
        for position, sublayer in enumerate(sublayers):
            if isinstance(sublayer, CrossAttention):
                sublayers[position] = sublayer._replace(kv_start=start)
                start += 2 * sublayer.heads.width
    return placed


def kv_gradient_parts(backend: Backend, layers: Sequence[Sequence[Sublayer]], memory: Linear) -> int:
    """How many cross-attentions would share a `KvGradient` for the product `memory`. Zero if they cannot write one."""
    heads = [part.heads for layer in layers for part in layer if isinstance(part, CrossAttention)]
    dtype = memory.dtype(backend)
    able = all(writes_fp8(backend, dtype, each) and 2 * each.width * len(heads) == memory.outputs for each in heads)
    return len(heads) if able else 0


def _forward(
    part: Attention, backend: Backend, x: Tensor, kv: Tensor | None, spans: Spans, dropout: Dropout, **options: Any
) -> tuple[Tensor, Saved]:
    if fused := _kernel_writes_for(part.output, backend, part.heads):
        x, weight = part.input.cast_ahead(backend, x, part.output, gradient=False)
        options["run"] = forward_in_fp8
    q, x = part.input.forward_saving(backend, x, masks=dropout)
    attended, log_sum_exp, *layouts = attention_forward(backend, q, kv, spans, part.heads, dropout, **options)
    factor = Factors(layouts[0], layouts[1], weight) if fused else attended
    branch, factor = part.output.without_bias().forward_saving(backend, factor, masks=dropout.moved(1))
    return branch, (x, q, attended, log_sum_exp, factor)


def _backward(
    part: Attention,
    backend: Backend,
    d_branch: Tensor,
    saved: Saved,
    kv: Tensor | None,
    spans: Spans,
    dropout: Dropout,
    fp8_kv: KvGradient | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of `x` and `kv`."""
    x, q, attended, log_sum_exp, factor = saved
    if fused := _kernel_writes_for(part.input, backend, part.heads):
        d_branch, weight = part.output.cast_ahead(backend, d_branch, part.input, gradient=True)
    if fused or fp8_kv is not None:
        options["run"] = functools.partial(backward_in_fp8, casts_d_q=fused, kv=fp8_kv)
    d_attended = part.output.without_bias().backward(backend, factor, d_branch, masks=dropout.moved(1))
    d_q, d_kv = attention_backward(
        backend, d_attended, q, kv, attended, log_sum_exp, spans, part.heads, dropout, q_bias=part.input.bias, **options
    )
    d_q = Factors(d_q[0], d_q[1], weight) if fused else d_q
    return part.input.without_bias().backward(backend, x, d_q, masks=dropout), d_kv


def _kernel_writes_for(product: Linear, backend: Backend, heads: Heads) -> bool:
    return product.fp8 and writes_fp8(backend, product.dtype(backend), heads)
