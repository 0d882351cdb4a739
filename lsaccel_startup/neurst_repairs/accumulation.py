"""The Keras model that gives NeurST's trainer its `update_cycle` and `freeze_variables` back."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from neurst.layers.metric_layers.token_metric_layers import SequenceTokenMetricLayer


class AccumulatingModel(tf.keras.Model):
    """One step of `fit` reads `update_cycle` batches and applies the gradient of their union."""

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        update_cycle: int | None = 1,
        freeze_variables: str | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
    ) -> None:
        del clip_value, clip_norm  # the trainer gives both to the optimizer too
        super().__init__(inputs, outputs)
        self._update_cycle = 1 if update_cycle is None else int(update_cycle)
        if self._update_cycle < 1:
            raise ValueError(f"update_cycle must be at least 1, but is {update_cycle}")
        self._frozen = freeze_variables
        # Metrics are already taken over all replicas. On several workers, Keras would add up each replica's copy.
        self.distribute_reduction_method = "first"

    @property
    def trainable_weights(self) -> list[tf.Variable]:
        return [weight for weight in super().trainable_weights if not self._is_frozen(weight)]

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        return [*filter(self._is_frozen, super().trainable_weights), *super().non_trainable_weights]

    def _is_frozen(self, weight: tf.Variable) -> bool:
        pattern = getattr(self, "_frozen", None)
        return bool(pattern and re.search(pattern, weight.name))

    def make_train_function(self, force: bool = False) -> Callable[[Any], Any]:
        if self._update_cycle == 1:
            return super().make_train_function(force)
        if force or self.__dict__.get("train_function") is None:
            self.train_function = _Cycle(self, self._update_cycle)
        return self.train_function


class _Cycle:
    """Sums gradients on each replica, so that replicas exchange them once an update."""

    def __init__(self, model: tf.keras.Model, length: int) -> None:
        self._model, self._length = model, length
        self._count_tokens = _token_counter(model)
        self._sums = [_replica_local_zeros(weight.shape) for weight in model.trainable_weights]
        self._tokens = _replica_local_zeros([])
        self._reached: list[bool] = []
        run = model.distribute_strategy.run
        self._add_batch = tf.function(lambda batches: run(self._add, (next(batches),)), reduce_retracing=True)
        self._update = tf.function(self._update_replicas)

    def __call__(self, batches: Any) -> dict[str, tf.Tensor]:
        for _ in range(self._length):
            self._add_batch(batches)
        return self._update()

    def _add(self, batch: Any) -> None:
        model, optimizer = self._model, self._model.optimizer
        inputs, targets, sample_weight = tf.keras.utils.unpack_x_y_sample_weight(batch)
        with tf.GradientTape() as tape:
            loss = model.compute_loss(inputs, targets, model(inputs, training=True), sample_weight)
        # Unlike the tape, the optimizer applies and removes the loss scale.
        gradients = [gradient for gradient, _ in optimizer._compute_gradients(loss, model.trainable_weights, tape=tape)]
        self._reached = [gradient is not None for gradient in gradients]
        tokens = self._count_tokens(inputs)  # the loss is a mean over them
        self._tokens.assign_add(tokens)
        for total, gradient in zip(self._sums, gradients, strict=True):
            if gradient is not None:
                total.assign_add(tf.convert_to_tensor(gradient) * tokens)

    def _update_replicas(self) -> dict[str, tf.Tensor]:
        self._model.distribute_strategy.run(self._apply)
        self._model._train_counter.assign_add(1)
        return self._model.get_metrics_result()

    def _apply(self) -> None:
        scale = tf.math.reciprocal_no_nan(self._tokens)
        triples = zip(self._sums, self._model.trainable_weights, self._reached, strict=True)
        self._model.optimizer.apply_gradients(
            [(total * scale, weight) for total, weight, reached in triples if reached]
        )
        for total in (*self._sums, self._tokens):
            total.assign(tf.zeros(total.shape))


def _replica_local_zeros(shape: Any) -> tf.Variable:
    return tf.Variable(
        tf.zeros(shape),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


def _token_counter(model: tf.keras.Model) -> Callable[[Any], Any]:
    """Counts a batch's target tokens as the task's log does. Where it counts none, batches weigh the same."""
    for layer in model.layers:
        if isinstance(layer, SequenceTokenMetricLayer) and layer._key == "trg":
            return tf.keras.Model(model.input, layer.calculate(*layer.input)["trg_real_tokens"])
    return lambda inputs: 1.0
