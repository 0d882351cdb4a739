"""Describes NeurST's layers as blocks that read the same variables."""

from __future__ import annotations

from typing import Any, cast

import tensorflow as tf
from neurst.layers.common_layers import PositionEmbeddingWrapper
from neurst.layers.decoders import Decoder
from neurst.layers.encoders import Encoder
from neurst.models.encoder_decoder_model import EncoderDecoderModel
from tf_keras.layers import Layer

from lsaccel.blocks.attention import CrossAttention, SelfAttention, with_kv_starts
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.ops.attention import Heads
from lsaccel.ops.contract import Parameter
from lsaccel.ops.layer_norm import Norm
from lsaccel.tf_ext.gradients import parameter

ACTIVATIONS = {
    "relu": "relu",
    "tanh": "tanh",
    "gelu": "gelu_tanh",
    "gelu_approx": "gelu_tanh",
    "gelu_nonapprox": "gelu",
    None: "linear",
}


class Description:
    """The blocks for one forward pass. A variable that several blocks use is cast to the compute type once."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._cast: dict[int, Parameter] = {}

    def table(self, modality: Layer) -> Parameter:
        return self._parameter(word_embedding(modality)._shared_weights)

    def embedding(
        self, modality: Layer, stack: Encoder | Decoder, start: int | tf.Tensor, length: tf.Tensor
    ) -> Embedding:
        """The embedding of `length` positions from `start`. It includes the dropout with which `stack` begins."""
        timing = modality._timing if isinstance(modality, PositionEmbeddingWrapper) else None
        table = self.table(modality)
        width, positions = table.value.shape[1], None
        if timing == "sinusoids" and not modality._sinusoids_as_variable:
            # NeurST computes these in the compute type. Its checkpoints expect that rounding, so its function is used.
            signal = modality.add_sinusoids_timing_signal(tf.zeros([1, length, width], self._dtype), start)
            positions = Parameter(signal[0], trainable=False)
        elif timing:
            variable = modality._position_emb_table
            positions = parameter(tf.slice(variable, [start, 0], [length, width]), self._dtype)
            positions.trainable = variable.trainable
        scale = width**0.5 if timing == "sinusoids" else 1.0
        return Embedding(table, positions, scale, dropout=input_dropout(stack))

    def stack(self, stack: Encoder | Decoder) -> Stack:
        pre_norm = not stack.get_config()["post_normalize"]
        layers = with_kv_starts([self._layer(layer) for layer in stack._stacking_layers])
        return Stack(layers, pre_norm, self._norm(stack._output_norm_layer) if pre_norm else None)

    def memory_product(self, decoder: Decoder) -> Linear:
        """The keys and values of all layers, as one product."""
        products = [self._linear(layer._crossatt_layer.layer._kv_transform_layer) for layer in decoder._stacking_layers]
        kernel = tf.concat([cast(Parameter, product.weight).value for product in products], axis=1)
        bias = tf.concat([product.bias.value for product in products if product.bias is not None], axis=0)
        return Linear(Parameter(kernel), Parameter(bias), inputs_first=True)

    def output_layer(self, model: EncoderDecoderModel) -> Linear:
        if (dense := model._output_linear_layer) is not None:
            return Linear(self._parameter(dense.kernel), self._parameter(dense.bias), inputs_first=True)
        return Linear(self.table(model._trg_modality), self._parameter(word_embedding(model._trg_modality)._bias))

    def _layer(self, layer: Layer) -> list[Sublayer]:
        width, dropout = layer._hidden_size, layer._layer_postprocess_dropout_rate
        heads = Heads(layer._num_attention_heads, width // layer._num_attention_heads)

        def attention(wrapper: Layer, first_product: Layer) -> tuple[Any, ...]:
            products = self._linear(first_product), self._linear(wrapper.layer._output_transform_layer)
            return *products, heads, self._norm(wrapper._norm_layer), dropout, layer._attention_dropout_rate

        own = layer._selfatt_layer
        sublayers: list[Sublayer] = [SelfAttention(*attention(own, own.layer._qkv_transform_layer))]
        if cross := getattr(layer, "_crossatt_layer", None):
            sublayers.append(CrossAttention(*attention(cross, cross.layer._q_transform_layer)))
        network, norm = layer._ffn_layer.layer, self._norm(layer._ffn_layer._norm_layer)
        # These layers overwrite `kernel` with a tensor when called, and keep the variable as `v`.
        expand, output = (
            Linear(self._parameter(dense.v), self._parameter(dense.bias), inputs_first=True)
            for dense in (network._conv1, network._conv2)
        )
        activation = ACTIVATIONS[layer._ffn_activation]
        return [*sublayers, FeedForward(expand, output, activation, norm, dropout, layer._ffn_dropout_rate)]

    def _linear(self, layer: Layer) -> Linear:
        return Linear(self._parameter(layer._kernel), self._parameter(layer._bias), inputs_first=True)

    def _norm(self, layer: Layer) -> Norm:
        return Norm(self._parameter(layer.gamma), self._parameter(layer.beta), layer.epsilon)

    def _parameter(self, variable: tf.Variable) -> Parameter:
        if id(variable) not in self._cast:
            self._cast[id(variable)] = parameter(variable, self._dtype)
        return self._cast[id(variable)]


def input_dropout(stack: Encoder | Decoder) -> float:
    return stack.get_config()["layer_postprocess_dropout_rate"]


def word_embedding(modality: Layer) -> Layer:
    return modality.embedding_layer if isinstance(modality, PositionEmbeddingWrapper) else modality
