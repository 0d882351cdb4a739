"""NeurST's label-smoothed cross-entropy on the fused kernel."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf
from neurst.criterions import label_smoothed_cross_entropy

from lsaccel.tf_ext.functional import cross_entropy


class LabelSmoothedCrossEntropy(label_smoothed_cross_entropy.LabelSmoothedCrossEntropy):
    def __call__(self, model_inp: dict[str, Any], model_out: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each sentence's summed loss, the number of sentences, and each sentence's number of tokens."""
        losses, weights = self._token_losses(model_inp, model_out)
        return tf.reduce_sum(losses, axis=1), tf.cast(tf.shape(losses)[:1], tf.float32), tf.reduce_sum(weights, axis=1)

    def reduce_loss(self, model_inp: dict[str, Any], model_out: Any) -> tf.Tensor:
        # One sum over all tokens: the gradient of a sum by sentence would compute a shape on the GPU and wait for it.
        losses, weights = self._token_losses(model_inp, model_out)
        return tf.reduce_sum(losses) / tf.reduce_sum(weights)

    def _token_losses(self, model_inp: dict[str, Any], model_out: Any) -> tuple[tf.Tensor, tf.Tensor]:
        logits = model_out["logits"] if isinstance(model_out, dict) else model_out
        tensors = {key: model_inp[key] for key in _TokenLosses.KEYS if model_inp.get(key) is not None}
        # NeurST calls its criterion on Keras' symbolic tensors, so the work has to be done inside a layer.
        return _TokenLosses(self._label_smoothing)({**tensors, "logits": logits})


class _TokenLosses(tf.keras.layers.Layer):
    """Each target token's weighted loss, and its weight."""

    KEYS = ("trg", "trg_padding", "padding", "trg_length", "length", "mask")

    def __init__(self, label_smoothing: float) -> None:
        super().__init__(autocast=False)
        self._label_smoothing = label_smoothing

    def call(self, batch: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        labels, logits = batch["trg"], batch["logits"]
        losses = cross_entropy(labels, logits, self._label_smoothing, smooth_over="others")
        losses -= _entropy_of_smoothed_label(self._label_smoothing, logits.shape[-1])
        padding = batch.get("trg_padding", batch.get("padding"))
        if padding is None:
            lengths = tf.cast(batch.get("trg_length", batch.get("length")), tf.float32)
            positions = tf.cumsum(tf.ones_like(losses), axis=1, exclusive=True)
            weights = tf.cast(positions < lengths[:, None], tf.float32)
        else:
            weights = 1.0 - tf.cast(padding, tf.float32)
        if "mask" in batch:
            weights *= tf.cast(batch["mask"], tf.float32)
        return losses * weights, weights


def _entropy_of_smoothed_label(smoothing: float, vocabulary: int) -> float:
    """The least possible loss, which NeurST subtracts."""
    shares = ((1.0 - smoothing, 1), (smoothing, max(vocabulary - 1, 1)))
    return -sum(mass * math.log(mass / classes) for mass, classes in shares if mass)
