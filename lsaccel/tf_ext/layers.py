"""Keras layers for the single ops. They extend `tf.keras`, whether that is Keras 3 or `tf-keras`."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from lsaccel.blocks import embedding
from lsaccel.blocks.linear import Linear
from lsaccel.ops.contract import Parameter
from lsaccel.tf_ext import checks, functional, padded
from lsaccel.tf_ext.gradients import parameter

serializable = tf.keras.utils.register_keras_serializable(package="lsaccel")


class FusedLayer(tf.keras.layers.Layer):
    """Keeps the constructor's `settings` as attributes, and returns them from `get_config`."""

    built: bool

    def __init__(self, settings: dict[str, Any], **keras_arguments: Any) -> None:
        super().__init__(**keras_arguments)
        self.supports_jit = False  # Keras 3 would otherwise choose jit_compile=True on a GPU
        self._setting_names = " ".join(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self._setting_names.split()}}

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@serializable
class LayerNorm(FusedLayer):
    """Layer normalisation over the last dimension, with weights `gamma` and `beta`."""

    def __init__(self, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__({"epsilon": epsilon}, **kwargs)

    def build(self, input_shape: Any) -> None:
        width = checks.last_dimension("x", tf.TensorSpec(input_shape))
        self.gamma = self.add_weight(name="gamma", shape=(width,), initializer="ones")
        self.beta = self.add_weight(name="beta", shape=(width,), initializer="zeros")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return functional.layer_norm(x, self.gamma, self.beta, self.epsilon)


@serializable
class Dropout(FusedLayer):
    """`dropout`, while training."""

    def __init__(self, rate: float, **kwargs: Any) -> None:
        super().__init__({"rate": checks.rate("rate", rate)}, **kwargs)

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return functional.dropout(x, self.rate) if training else x


@serializable
class Softmax(FusedLayer):
    """`softmax` as a layer."""

    def __init__(self, causal: bool = False, **kwargs: Any) -> None:
        super().__init__({"causal": causal}, **kwargs)

    def call(self, x: tf.Tensor, padding: tf.Tensor | None = None) -> tf.Tensor:
        return functional.softmax(x, padding, self.causal)


@serializable
class Embedding(FusedLayer):
    """`dropout(scale * embeddings[ids] + positions)`, for ids of shape `[batch, length]`.

    `positions` is `"sinusoidal"`, `"learned"` (which needs `max_length`) or `None`. `scale` defaults to `sqrt(width)`.
    """

    def __init__(
        self,
        vocabulary_size: int,
        width: int,
        positions: str | None = "sinusoidal",
        max_length: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if positions not in ("sinusoidal", "learned", None):
            raise ValueError(f"positions must be 'sinusoidal', 'learned' or None, but is {positions!r}")
        if (positions == "learned") != (max_length is not None):
            raise ValueError("give max_length with positions='learned', and only then")
        settings = {
            "vocabulary_size": checks.positive("vocabulary_size", vocabulary_size),
            "width": checks.positive("width", width),
            "positions": positions,
            "max_length": None if max_length is None else checks.positive("max_length", max_length),
            "scale": math.sqrt(width) if scale is None else float(scale),
            "dropout": checks.rate("dropout", dropout),
        }
        super().__init__(settings, **kwargs)

    def build(self, input_shape: Any) -> None:
        def table(name: str, rows: int) -> Any:
            initializer = tf.keras.initializers.RandomNormal(stddev=self.width**-0.5)
            return self.add_weight(name=name, shape=(rows, self.width), initializer=initializer)

        self.embeddings = table("embeddings", self.vocabulary_size)
        if self.positions == "learned":
            self.position_embeddings = table("position_embeddings", self.max_length)

    def call(self, ids: tf.Tensor, start: Any = 0, training: bool | None = None) -> tf.Tensor:
        """`start` is the position of the first column, for decoding."""
        ids = checks.shaped("ids", checks.integers("ids", ids), batch=None, length=None)
        start, length, positions = tf.cast(start, tf.int32), tf.shape(ids)[1], None
        if self.positions == "learned":
            too_long = [f"learned positions end at max_length={self.max_length}, but ids reach", start + length]
            with tf.control_dependencies([tf.debugging.Assert(start + length <= self.max_length, too_long)]):
                table = tf.slice(tf.convert_to_tensor(self.position_embeddings), [start, 0], [length, self.width])
            positions = parameter(table, self.compute_dtype)
        elif self.positions:
            positions = Parameter(tf.cast(_sinusoids(start, length, self.width), self.compute_dtype), trainable=False)
        table = parameter(self.embeddings, self.compute_dtype)
        return padded.embed(
            embedding.Embedding(table, positions, self.scale, dropout=self.dropout), ids, bool(training)
        )

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """`x` times the transposed table: the output layer of a model with tied weights."""
        if not self.built:
            raise ValueError("call the embedding on ids before asking it for logits")
        x = tf.cast(checks.floats("x", x), self.compute_dtype)
        if checks.last_dimension("x", x) != self.width:
            raise ValueError(f"x must have shape [..., width={self.width}], but has {x.shape.as_list()}")
        return padded.project(Linear(parameter(self.embeddings, x.dtype)), x)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape, self.width)


def _sinusoids(start: tf.Tensor, length: tf.Tensor, width: int) -> tf.Tensor:
    """All the sines, then all the cosines, with wavelengths from 2 pi to 10,000 times that."""
    half = width // 2
    frequencies = tf.constant([1e-4 ** (index / max(half - 1, 1)) for index in range(half)], tf.float32)
    angles = tf.cast(tf.range(start, start + length), tf.float32)[:, None] * frequencies
    return tf.ensure_shape(tf.concat([tf.sin(angles), tf.cos(angles), tf.zeros([length, width % 2])], 1), [None, width])


@serializable
class CrossEntropyLoss(tf.keras.losses.Loss):
    """`cross_entropy` as a Keras loss. Its mean leaves out the labels that equal `ignore_class`."""

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_class: int | None = None,
        smooth_over: str = "all",
        name: str = "cross_entropy",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        functional.smoothing_rule(smooth_over, label_smoothing)
        self.label_smoothing, self.ignore_class, self.smooth_over = label_smoothing, ignore_class, smooth_over

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        labels = tf.cast(y_true, tf.int64)  # Keras casts labels to floats
        if labels.shape.rank == y_pred.shape.rank and labels.shape[-1] == 1:
            labels = labels[..., 0]
        losses = functional.cross_entropy(labels, y_pred, self.label_smoothing, self.ignore_class, self.smooth_over)
        if self.ignore_class is None or self.reduction not in ("auto", "sum_over_batch_size", "mean"):
            return losses
        counted = tf.reduce_mean(tf.cast(tf.not_equal(labels, self.ignore_class), losses.dtype))
        return tf.math.divide_no_nan(losses, counted)

    def get_config(self) -> dict[str, Any]:
        names = ("label_smoothing", "ignore_class", "smooth_over")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
