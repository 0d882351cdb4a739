"""NeurST's Transformer on the fused blocks.

Stock's own layers still create the variables, so names, shapes and initial values are stock's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from neurst.layers.common_layers import PositionEmbeddingWrapper
from neurst.layers.quantization import QuantLayer
from neurst.models import transformer

from lsaccel.blocks.attention import CrossAttention, SelfAttention
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.errors import UserError
from lsaccel.ops.attention import Heads
from lsaccel.ops.contract import Parameter
from lsaccel.ops.layer_norm import Norm
from lsaccel.tf_ext import padded
from lsaccel.tf_ext.gradients import parameter

USE_STOCK = "Run it without the fused kernels: lsaccel neurst --stock ..."

_ACTIVATIONS = {
    "relu": "relu",
    "tanh": "tanh",
    "gelu": "gelu_tanh",
    "gelu_approx": "gelu_tanh",
    "gelu_nonapprox": "gelu",
    None: "linear",
}


class Transformer(transformer.Transformer):
    """It has stock's class name, because that is what `model_configs.yml` records."""

    _has_variables = False

    @classmethod
    def new(cls, args: dict[str, Any], src_meta: Any, trg_meta: Any, name: str | None = None) -> Transformer:
        _refuse_unsupported(args)
        model = super().new(args, src_meta, trg_meta, name=name)  # runs stock's layers once
        model._has_variables = True
        # That run gathered from the tables, after which TensorFlow would copy them at every read.
        for modality in (model._src_modality, model._trg_modality):
            table = _words(modality)._shared_weights
            for replica in getattr(table, "values", [table]):
                tf.raw_ops.DisableCopyOnRead(resource=replica.handle)
        return model

    def get_symbols_to_logits_fn(
        self, inputs: dict[str, Any], is_training: bool, is_inference: bool, decode_padded_length: int | None = None
    ) -> tuple[Callable[..., tf.Tensor], dict[str, Any]]:
        if not self._has_variables:
            return super().get_symbols_to_logits_fn(inputs, is_training, is_inference, decode_padded_length)
        blocks = _Blocks(self.compute_dtype)
        encoder, decoder = blocks.stack(self._encoder), blocks.stack(self._decoder)
        output_layer, table = blocks.output_layer(self), blocks.table(self._trg_modality)

        lengths = _source_lengths(inputs)
        source = inputs["src"]
        x = blocks.embed(self._src_modality, blocks.table(self._src_modality), self._encoder, source, 0, is_training)
        monotonic = bool(self._encoder.get_config()["attention_monotonic"])
        x = padded.run_stack(encoder, x, lengths, causal=monotonic, training=is_training)
        cache = {"memory": padded.project(blocks.memory_product(self._decoder), x), "memory_lengths": lengths}
        if is_inference:
            shape = [tf.shape(source)[0], decode_padded_length or 0, 2 * self._decoder.get_config()["hidden_size"]]
            cache["past"] = [tf.zeros(shape, x.dtype) for _ in decoder.layers]

        def symbols_to_logits(symbols: tf.Tensor, cache: dict[str, Any], time: Any = None) -> tf.Tensor:
            one_step, start = symbols.shape.rank == 1, 0 if time is None else time
            ids = symbols[:, None] if one_step else symbols
            y = blocks.embed(self._trg_modality, table, self._decoder, ids, start, is_training)
            past = cache.get("past")
            if past is not None:
                past = [layer[:, :start] if decode_padded_length else layer for layer in past]
            memory = padded.Memory(cache["memory"], cache["memory_lengths"])
            y = padded.run_stack(decoder, y, causal=True, memory=memory, training=is_training, past=past)
            if past is not None:  # NeurST's searches expect the cache to change in place
                cache["past"] = [_padded_to(layer, decode_padded_length) for layer in past]
            return padded.project(output_layer, y[:, 0] if one_step else y)

        return symbols_to_logits, {
            "decoder_input": inputs["trg_input"],
            "decoder_internal_cache": cache,
            "encoder_inputs_maxlen": tf.shape(source)[1],
            **{key: self._trg_meta[key] for key in ("eos_id", "unk_id")},
        }


def _refuse_unsupported(args: dict[str, Any]) -> None:
    if QuantLayer.enable_quant:
        raise UserError(f"the fused model does not support --enable_quant. {USE_STOCK}")
    for side in ("encoder", "decoder"):
        for option, supported in (("attention_type", ["dot_product"]), ("ffn_activation", list(_ACTIVATIONS))):
            if (value := args[f"{side}.{option}"]) not in supported:
                choices = ", ".join(filter(None, supported))
                raise UserError(f"the fused model does not support --{side}.{option} {value}; it has {choices}")
        if args[f"{side}.num_layers"] == 0:
            raise UserError(f"the fused model does not support --{side}.num_layers 0. {USE_STOCK}")


def _source_lengths(inputs: dict[str, Any]) -> tf.Tensor:
    if inputs.get("src_padding") is None:
        return tf.cast(inputs["src_length"], tf.int64)
    real = tf.cast(tf.equal(inputs["src_padding"], 0), tf.int64)
    message = "the fused model needs src_padding to mark only the end of each sentence"
    with tf.control_dependencies([tf.debugging.assert_less_equal(real[:, 1:], real[:, :-1], message)]):
        return tf.reduce_sum(real, axis=1)


def _padded_to(past: tf.Tensor, length: int | None) -> tf.Tensor:
    """`padded_decode` wants a cache whose shape never changes."""
    if not length:
        return past
    return tf.ensure_shape(tf.pad(past, [[0, 0], [0, length - tf.shape(past)[1]], [0, 0]]), [None, length, None])


class _Blocks:
    """Describes stock's layers as blocks, for one pass. Each variable is cast once."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._cast: dict[int, Parameter] = {}

    def table(self, modality: Any) -> Parameter:
        return self._parameter(_words(modality)._shared_weights)

    def embed(self, modality: Any, table: Parameter, coder: Any, ids: tf.Tensor, start: Any, training: bool) -> Any:
        """Stock's encoder and decoder begin with dropout, which this takes over."""
        timing = modality._timing if isinstance(modality, PositionEmbeddingWrapper) else None
        length, width, positions = tf.shape(ids)[1], table.value.shape[1], None
        if timing == "sinusoids" and not modality._sinusoids_as_variable:
            # Stock's function, in the compute type: checkpoints were trained on its rounding.
            signal = modality.add_sinusoids_timing_signal(tf.zeros([1, length, width], self._dtype), start)
            positions = Parameter(signal[0], trainable=False)
        elif timing:
            variable = modality._position_emb_table
            positions = parameter(tf.slice(variable, [start, 0], [length, width]), self._dtype)
            positions.trainable = variable.trainable
        scale = width**0.5 if timing == "sinusoids" else 1.0
        dropout = coder.get_config()["layer_postprocess_dropout_rate"]
        return padded.embed(Embedding(table, positions, scale, dropout=dropout), ids, training)

    def stack(self, coder: Any) -> Stack:
        pre_norm = not coder.get_config()["post_normalize"]
        layers = [self._layer(layer, index) for index, layer in enumerate(coder._stacking_layers)]
        return Stack(layers, pre_norm, self._norm(coder._output_norm_layer) if pre_norm else None)

    def memory_product(self, decoder: Any) -> Linear:
        """The keys and values of all layers, as one product."""
        parts = [self._linear(layer._crossatt_layer.layer._kv_transform_layer) for layer in decoder._stacking_layers]
        kernel, bias = (Parameter(tf.concat([part[field].value for part in parts], axis=-1)) for field in (0, 1))
        return Linear(kernel, bias, inputs_first=True)

    def output_layer(self, model: Transformer) -> Linear:
        if (dense := model._output_linear_layer) is not None:
            return Linear(self._parameter(dense.kernel), self._parameter(dense.bias), inputs_first=True)
        return Linear(self.table(model._trg_modality), self._parameter(_words(model._trg_modality)._bias))

    def _layer(self, layer: Any, index: int) -> list[Sublayer]:
        width, dropout = layer._hidden_size, layer._layer_postprocess_dropout_rate
        heads = Heads(layer._num_attention_heads, width // layer._num_attention_heads)

        def attention(wrapper: Any, first_product: Any) -> tuple[Any, ...]:
            products = self._linear(first_product), self._linear(wrapper.layer._output_transform_layer)
            return *products, heads, self._norm(wrapper._norm_layer), dropout, layer._attention_dropout_rate

        own = layer._selfatt_layer
        sublayers: list[Sublayer] = [SelfAttention(*attention(own, own.layer._qkv_transform_layer))]
        if cross := getattr(layer, "_crossatt_layer", None):
            block = CrossAttention(*attention(cross, cross.layer._q_transform_layer))
            sublayers.append(block._replace(kv_start=2 * width * index))
        network, norm = layer._ffn_layer.layer, self._norm(layer._ffn_layer._norm_layer)
        # These layers overwrite `kernel` with a tensor when called, and keep the variable as `v`.
        expand, output = (
            Linear(self._parameter(dense.v), self._parameter(dense.bias), inputs_first=True)
            for dense in (network._conv1, network._conv2)
        )
        activation = _ACTIVATIONS[layer._ffn_activation]
        return [*sublayers, FeedForward(expand, output, activation, norm, dropout, layer._ffn_dropout_rate)]

    def _linear(self, layer: Any) -> Any:
        return Linear(self._parameter(layer._kernel), self._parameter(layer._bias), inputs_first=True)

    def _norm(self, layer: Any) -> Norm:
        return Norm(self._parameter(layer.gamma), self._parameter(layer.beta), layer.epsilon)

    def _parameter(self, variable: tf.Variable) -> Parameter:
        if id(variable) not in self._cast:
            self._cast[id(variable)] = parameter(variable, self._dtype)
        return self._cast[id(variable)]


def _words(modality: Any) -> Any:
    return modality.embedding_layer if isinstance(modality, PositionEmbeddingWrapper) else modality
