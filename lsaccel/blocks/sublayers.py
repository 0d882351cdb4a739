"""The three branches of a Transformer layer, on packed `[tokens, width]` tensors.

A branch stops before the bias of its `output` product: the stack fuses that with dropout, the
residual and the norm. `forward` returns the branch and a tuple of saved tensors for `backward`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lsaccel.blocks.linear import Linear
from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.attention import Heads, Spans, attention_backward, attention_forward
from lsaccel.ops.contract import NO_DROPOUT, Backend, Dropout, Tensor
from lsaccel.ops.layer_norm import Norm

Saved = tuple[Tensor, ...]


@dataclass
class Context:
    """What one pass through a stack needs besides its input."""

    spans: Spans | None = None  # of self-attention
    seed: Tensor | None = None  # None turns all dropout off
    first_site: int = 0  # passes that share a seed keep their masks apart by this
    cross_spans: Spans | None = None
    memory_kv: Tensor | None = None  # the keys and values of every cross-attention, side by side
    d_memory_kv: Tensor | None = None  # their gradient; give a buffer if there is more than one
    # When decoding: (layer, packed QKV of the new tokens) -> [rows, 2 * width] keys and values that `spans` index.
    extend_cache: Callable[[int, Tensor], Tensor] | None = None

    def dropout(self, rate: float, site: int) -> Dropout:
        return NO_DROPOUT if self.seed is None else Dropout(rate, self.seed, self.first_site + site)


class Place(NamedTuple):
    """Where in its stack a sublayer is."""

    layer: int
    site: int


class SelfAttention(NamedTuple):
    qkv: Linear
    output: Linear
    heads: Heads
    norm: Norm
    dropout: float = 0.0
    attention_dropout: float = 0.0

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        assert context.spans is not None
        qkv = self.qkv.forward(backend, x)
        cache = None if context.extend_cache is None else context.extend_cache(place.layer, qkv)
        dropout = context.dropout(self.attention_dropout, place.site)
        attended, log_sum_exp = attention_forward(backend, qkv, cache, context.spans, self.heads, dropout)
        return self.output.without_bias().forward(backend, attended), (x, qkv, attended, log_sum_exp)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        assert context.spans is not None
        if context.extend_cache is not None:
            raise RuntimeError("there is no backward pass through a decoding cache")
        x, qkv, attended, log_sum_exp = saved
        d_attended = self.output.without_bias().backward(backend, attended, d_branch)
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
        )
        return self.qkv.without_bias().backward(backend, x, d_qkv)


class CrossAttention(NamedTuple):
    query: Linear
    output: Linear
    heads: Heads
    norm: Norm
    dropout: float = 0.0
    attention_dropout: float = 0.0
    kv_start: int = 0  # the first column of its keys in `Context.memory_kv`

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        assert context.cross_spans is not None and context.memory_kv is not None
        q = self.query.forward(backend, x)
        dropout = context.dropout(self.attention_dropout, place.site)
        attended, log_sum_exp = attention_forward(
            backend, q, context.memory_kv, context.cross_spans, self.heads, dropout, self.kv_start
        )
        return self.output.without_bias().forward(backend, attended), (x, q, attended, log_sum_exp)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        assert context.cross_spans is not None
        x, q, attended, log_sum_exp = saved
        d_attended = self.output.without_bias().backward(backend, attended, d_branch)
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


class FeedForward(NamedTuple):
    expand: Linear
    output: Linear
    activation: str
    norm: Norm
    dropout: float = 0.0
    activation_dropout: float = 0.0

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        expanded = self.expand.without_bias().forward(backend, x)
        dropout = context.dropout(self.activation_dropout, place.site)
        hidden, kept = activation_forward(backend, expanded, self.expand.bias, self.activation, dropout)
        return self.output.without_bias().forward(backend, hidden), (x, kept, hidden)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        x, kept, hidden = saved
        d_hidden = self.output.without_bias().backward(backend, hidden, d_branch)
        dropout = context.dropout(self.activation_dropout, place.site)
        d_expanded = activation_backward(backend, d_hidden, kept, self.expand.bias, self.activation, dropout)
        return self.expand.without_bias().backward(backend, x, d_expanded)


Sublayer = SelfAttention | CrossAttention | FeedForward
