"""Keras layers for a Transformer's encoder and decoder."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lsaccel.blocks.attention import CrossAttention, SelfAttention
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.ops.activation import ACTIVATIONS
from lsaccel.ops.attention import Heads
from lsaccel.ops.layer_norm import Norm
from lsaccel.tf_ext import checks, padded, sizes
from lsaccel.tf_ext.gradients import parameter
from lsaccel.tf_ext.layers import FusedLayer, serializable


class _TransformerLayer(FusedLayer):
    """A weight is an attribute with its own name, such as `self_attention_qkv_kernel`."""

    def __init__(
        self,
        width: int,
        heads: int,
        feed_forward_width: int,
        activation: str = "relu",
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        activation_dropout: float = 0.0,
        pre_norm: bool = True,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, but is {activation!r}")
        settings = {
            "width": checks.positive("width", width),
            "heads": checks.positive("heads", heads),
            "feed_forward_width": checks.positive("feed_forward_width", feed_forward_width),
            "activation": activation,
            "dropout": checks.rate("dropout", dropout),
            "attention_dropout": checks.rate("attention_dropout", attention_dropout),
            "activation_dropout": checks.rate("activation_dropout", activation_dropout),
            "pre_norm": pre_norm,
            "epsilon": epsilon,
        }
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, but {width} is not one of {heads}")
        super().__init__(settings, **kwargs)

    def build(self, input_shape: Any) -> None:
        width, inner = self.width, self.feed_forward_width
        self._add_sublayer("self_attention", qkv=(width, 3 * width), output=(width, width))
        self._add_sublayer("feed_forward", expand=(width, inner), output=(inner, width))

    def _add_sublayer(self, sublayer: str, **products: tuple[int, int]) -> None:
        def add(name: str, shape: tuple[int, ...], initializer: str) -> None:
            name = f"{sublayer}_{name}"
            setattr(self, name, self.add_weight(name=name, shape=shape, initializer=initializer))

        for product, shape in products.items():
            add(f"{product}_kernel", shape, "glorot_uniform")
            add(f"{product}_bias", shape[1:], "zeros")
        add("gamma", (self.width,), "ones")
        add("beta", (self.width,), "zeros")

    def _parameters(self, prefix: str, *names: str) -> list[Any]:
        return [parameter(getattr(self, f"{prefix}_{name}"), self.compute_dtype) for name in names]

    def _linear(self, name: str) -> Linear:
        kernel, bias = self._parameters(name, "kernel", "bias")
        return Linear(kernel, bias, inputs_first=True)

    def _norm(self, sublayer: str) -> Norm:
        gamma, beta = self._parameters(sublayer, "gamma", "beta")
        return Norm(gamma, beta, self.epsilon)

    def _attention(self, kind: Any, name: str, first_product: str) -> Sublayer:
        products = self._linear(f"{name}_{first_product}"), self._linear(f"{name}_output")
        heads = Heads(self.heads, self.width // self.heads)
        return kind(*products, heads, self._norm(name), self.dropout, self.attention_dropout)

    def _stack(self, *between: Sublayer) -> Stack:
        products = self._linear("feed_forward_expand"), self._linear("feed_forward_output")
        norm = self._norm("feed_forward")
        feed_forward = FeedForward(*products, self.activation, norm, self.dropout, self.activation_dropout)
        return Stack([[self._attention(SelfAttention, "self_attention", "qkv"), *between, feed_forward]], self.pre_norm)

    def _sequence(self, name: str, values: Any) -> tf.Tensor:
        tensor = checks.shaped(name, checks.floats(name, values), batch=None, length=None, width=self.width)
        return tf.cast(tensor, self.compute_dtype)


@serializable
class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and a feed-forward network, on `[batch, length, width]`."""

    def call(
        self, x: tf.Tensor, lengths: tf.Tensor | None = None, causal: bool = False, training: bool | None = None
    ) -> tf.Tensor:
        """`lengths`, `[batch]`, counts each sentence's tokens; the padding on their right is not attended to."""
        return padded.run_stack(self._stack(), self._sequence("x", x), lengths, causal=causal, training=bool(training))


@serializable
class TransformerDecoderLayer(_TransformerLayer):
    """Causal self-attention, attention to `memory`, and a feed-forward network, on `[batch, length, width]`."""

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        square = (self.width, self.width)
        self._add_sublayer("cross_attention", query=square, kv=(self.width, 2 * self.width), output=square)

    def call(
        self, x: tf.Tensor, memory: tf.Tensor, memory_lengths: tf.Tensor | None = None, training: bool | None = None
    ) -> tf.Tensor:
        """`memory` is `[batch, source length, width]`, and `memory_lengths` counts its tokens."""
        source = padded.Memory(self._keys_and_values(memory), memory_lengths)
        x = self._sequence("x", x)
        return padded.run_stack(self._decoder_stack(), x, causal=True, memory=source, training=bool(training))

    def initial_cache(self, memory: tf.Tensor, memory_lengths: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        """The cache that `decode` starts from. Each value has the batch first, so `tf.gather` reorders beams."""
        if not self.built:
            with tf.init_scope():
                self.build((None, None, self.width))
            self.built = True
        source = self._keys_and_values(memory)
        cache = {"past": source[:, :0], "memory": source}
        if memory_lengths is not None:
            cache["memory_lengths"] = tf.cast(checks.integers("memory_lengths", memory_lengths), tf.int64)
        return cache

    def decode(self, x: tf.Tensor, cache: dict[str, tf.Tensor]) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """The output for the next positions `x`, without dropout or a gradient, and a cache that includes them."""
        x = self._sequence("x", x)
        batch, width = sizes.shape_of(x)[0], 2 * self.width
        past = [checks.shaped("the cache", cache["past"], batch=batch, length=None, keys_and_values=width)]
        source = padded.Memory(cache["memory"], cache.get("memory_lengths"))
        y = padded.run_stack(self._decoder_stack(), x, causal=True, memory=source, past=past)
        return y, {**cache, "past": past[0]}

    def _keys_and_values(self, memory: tf.Tensor) -> tf.Tensor:
        return padded.project(self._linear("cross_attention_kv"), self._sequence("memory", memory))

    def _decoder_stack(self) -> Stack:
        return self._stack(self._attention(CrossAttention, "cross_attention", "query"))
