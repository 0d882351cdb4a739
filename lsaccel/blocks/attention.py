"""Self-attention and cross-attention as sublayers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lsaccel.blocks.decoding import Room, StateShape, Step
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.sublayer import Context, Place, Saved
from lsaccel.ops.attention import Heads, RelativeBias, attention_backward, attention_forward
from lsaccel.ops.contract import Backend, Tensor
from lsaccel.ops.decoding.attention import decode_cross_attention, decode_self_attention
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
        qkv, x = self.qkv.forward_saving(backend, x)
        dropout = context.dropout(self.attention_dropout, place.site)
        attended, log_sum_exp = attention_forward(
            backend, qkv, None, context.spans, self.heads, dropout, position_bias=self.position_bias
        )
        branch, factor = self.output.without_bias().forward_saving(backend, attended)
        return branch, (x, qkv, attended, log_sum_exp, factor)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        assert context.spans is not None
        x, qkv, attended, log_sum_exp, factor = saved
        d_attended = self.output.without_bias().backward(backend, factor, d_branch)
        dropout = context.dropout(self.attention_dropout, place.site)
        d_qkv, _ = attention_backward(
            backend,
            d_attended,
            qkv,
            None,
            attended,
            log_sum_exp,
            context.spans,
            self.heads,
            dropout,
            q_bias=self.qkv.bias,
            position_bias=self.position_bias,
        )
        return self.qkv.without_bias().backward(backend, x, d_qkv)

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
    kv_start: int = 0  # the first column of its keys in `Context.memory_kv`

    @property
    def input(self) -> Linear:
        return self.query

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        assert context.cross_spans is not None and context.memory_kv is not None
        q, x = self.query.forward_saving(backend, x)
        dropout = context.dropout(self.attention_dropout, place.site)
        attended, log_sum_exp = attention_forward(
            backend, q, context.memory_kv, context.cross_spans, self.heads, dropout, self.kv_start
        )
        branch, factor = self.output.without_bias().forward_saving(backend, attended)
        return branch, (x, q, attended, log_sum_exp, factor)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        assert context.cross_spans is not None
        x, q, attended, log_sum_exp, factor = saved
        d_attended = self.output.without_bias().backward(backend, factor, d_branch)
        d_q, context.d_memory_kv = attention_backward(
            backend,
            d_attended,
            q,
            context.memory_kv,
            attended,
            log_sum_exp,
            context.cross_spans,
            self.heads,
            context.dropout(self.attention_dropout, place.site),
            self.kv_start,
            context.d_memory_kv,
            q_bias=self.query.bias,
        )
        return self.query.without_bias().backward(backend, x, d_q)

    def state_shapes(self, room: Room, dtype: str) -> Sequence[StateShape]:
        return []

    def decode(self, backend: Backend, x: Tensor, state: Sequence[Tensor], step: Step) -> Tensor:
        q = self.query.forward(backend, x)
        attended = decode_cross_attention(
            backend, q, step.memory_kv, step.sources, self.heads, self.kv_start, step.scores
        )
        return self.output.without_bias().forward(backend, attended)
