"""NeurST's Transformer and SpeechTransformer on the fused blocks.

Stock's own layers still create the variables, so names, shapes and initial values are stock's. The classes have stock's
names too, because `model_configs.yml` records them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from neurst.layers.modalities.text_modalities import WordEmbeddingSharedWeights
from neurst.layers.quantization import QuantLayer
from neurst.models import speech_transformer, transformer
from neurst.models.encoder_decoder_model import EncoderDecoderModel

from lsaccel.errors import UserError
from lsaccel.tf_ext import padded
from lsaccel.tf_ext.functional import dropout
from lsaccel.tf_ext.neurst_plugin.description import ACTIVATIONS, Description, input_dropout, word_embedding

_USE_STOCK = "Run it without the fused kernels: lsaccel neurst --stock ..."


class FusedModel(EncoderDecoderModel):
    """The fused encoder, decoder and output layer. A subclass says how its source becomes the encoder's input."""

    _has_variables = False

    @classmethod
    def new(cls, args: dict[str, Any], src_meta: Any, trg_meta: Any, name: str | None = None) -> FusedModel:
        _refuse_unsupported(args)
        model = super().new(args, src_meta, trg_meta, name=name)  # runs stock's layers once, to create the variables
        model._has_variables = True
        # That run gathered from the tables, and TensorFlow copies such a variable at every read unless told not to.
        for embedding in map(word_embedding, (model._src_modality, model._trg_modality)):
            if isinstance(embedding, WordEmbeddingSharedWeights):
                for replica in getattr(embedding._shared_weights, "values", [embedding._shared_weights]):
                    tf.raw_ops.DisableCopyOnRead(resource=replica.handle)
        return model

    def _embed_source(self, inputs: dict[str, Any], blocks: Description, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """The encoder's input after its dropout, `[batch, length, width]`, and each sequence's length."""
        raise NotImplementedError

    def get_symbols_to_logits_fn(
        self, inputs: dict[str, Any], is_training: bool, is_inference: bool, decode_padded_length: int | None = None
    ) -> tuple[Callable[..., tf.Tensor], dict[str, Any]]:
        if not self._has_variables:
            return super().get_symbols_to_logits_fn(inputs, is_training, is_inference, decode_padded_length)
        blocks = Description(self.compute_dtype)
        encoder, decoder = blocks.stack(self._encoder), blocks.stack(self._decoder)
        output_layer = blocks.output_layer(self)
        blocks.table(self._trg_modality)  # cast here, so that a search does not cast it inside its loop

        x, lengths = self._embed_source(inputs, blocks, is_training)
        source_shape = tf.shape(x)
        monotonic = bool(self._encoder.get_config()["attention_monotonic"])
        x = padded.run_stack(encoder, x, lengths, causal=monotonic, training=is_training)
        cache = {"memory": padded.project(blocks.memory_product(self._decoder), x), "memory_lengths": lengths}
        if is_inference:
            shape = [source_shape[0], decode_padded_length or 0, 2 * self._decoder.get_config()["hidden_size"]]
            cache["past"] = [tf.zeros(shape, x.dtype) for _ in decoder.layers]

        def symbols_to_logits(symbols: tf.Tensor, cache: dict[str, Any], time: tf.Tensor | None = None) -> tf.Tensor:
            one_step, start = symbols.shape.rank == 1, 0 if time is None else time
            ids = symbols[:, None] if one_step else symbols
            embedding = blocks.embedding(self._trg_modality, self._decoder, start, tf.shape(ids)[1])
            y = padded.embed(embedding, ids, is_training)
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
            "encoder_inputs_maxlen": source_shape[1],
            **{key: self._trg_meta[key] for key in ("eos_id", "unk_id")},
        }


class Transformer(FusedModel, transformer.Transformer):
    def _embed_source(self, inputs: dict[str, Any], blocks: Description, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        embedding = blocks.embedding(self._src_modality, self._encoder, 0, tf.shape(inputs["src"])[1])
        return padded.embed(embedding, inputs["src"], training), _source_lengths(inputs)


class SpeechTransformer(FusedModel, speech_transformer.SpeechTransformer):
    def _embed_source(self, inputs: dict[str, Any], blocks: Description, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        x = self._src_modality(inputs["src"])  # the convolutions that subsample the audio stay NeurST's
        stride, lengths = self.args["modality.source.strides"], tf.cast(inputs["src_length"], tf.int64)
        # Each of the two convolutions divides the length by the stride, rounding up.
        lengths = (lengths + stride**2 - 1) // stride**2
        return dropout(x, input_dropout(self._encoder) if training else 0), lengths


def _refuse_unsupported(args: dict[str, Any]) -> None:
    if QuantLayer.enable_quant:
        raise UserError(f"the fused model does not support --enable_quant. {_USE_STOCK}")
    for side in ("encoder", "decoder"):
        for option, supported in (("attention_type", ["dot_product"]), ("ffn_activation", list(ACTIVATIONS))):
            if (value := args[f"{side}.{option}"]) not in supported:
                choices = ", ".join(filter(None, supported))
                raise UserError(f"the fused model does not support --{side}.{option} {value}; it has {choices}")
        if args[f"{side}.num_layers"] == 0:
            raise UserError(f"the fused model does not support --{side}.num_layers 0. {_USE_STOCK}")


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
