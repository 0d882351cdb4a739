"""Keras' Adam with the fused kernels, which update each variable and its moments in place."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lsaccel.ops.adam import Moments, Settings, adam_coefficients, adam_update
from lsaccel.tf_ext.backend import current_backend
from lsaccel.tf_ext.launch import VariableVector
from lsaccel.tf_ext.layers import serializable


def _coefficients(iterations: Any, *settings: Any) -> tf.Tensor:
    """What all variables share in one update. `settings` are the learning rate, both betas and epsilon."""
    row = [tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64) for value in Settings(*settings)]
    steps = tf.cast(tf.reshape(iterations, [1]), tf.int64)
    return adam_coefficients(current_backend(), tf.stack(row)[None], steps)[0]


def _update(coefficients: tf.Tensor, gradient: Any, variable: tf.Variable, *moments: tf.Variable) -> None:
    if variable.dtype not in (tf.float32, tf.float64):
        raise TypeError(
            f"the fused Adam needs float32 variables, but {variable.name} is {variable.dtype.name}: "
            "use a mixed precision policy, which keeps them in float32"
        )
    gradient = tf.convert_to_tensor(gradient)
    if not gradient.shape.is_compatible_with(variable.shape):
        raise ValueError(f"the gradient of {variable.name} must have shape {variable.shape}, but has {gradient.shape}")
    gradient = tf.reshape(tf.cast(gradient, variable.dtype), [variable.shape.num_elements()])
    with tf.device(variable.device):
        adam_update(current_backend(), coefficients, gradient, Moments(*map(VariableVector, (variable, *moments))))


class _Keras2Updates:
    """For the `legacy` optimizer of `tf-keras`, the one that NeurST can drive."""

    def _prepare_local(self: Any, device: str, dtype: tf.DType, state: dict[Any, Any]) -> None:
        settings = (self._decayed_lr(dtype), self._get_hyper("beta_1"), self._get_hyper("beta_2"), self.epsilon)
        state[device, dtype] = _coefficients(self.iterations, *settings)

    def _resource_apply_dense(self: Any, grad: Any, var: tf.Variable, apply_state: Any = None) -> tf.Operation:
        key = (var.device, var.dtype.base_dtype)
        coefficients = apply_state[key] if key in (apply_state or {}) else self._fallback_apply_state(*key)
        slots = ("m", "v", "vhat") if self.amsgrad else ("m", "v")
        _update(coefficients, grad, var, *(self.get_slot(var, slot) for slot in slots))
        return tf.no_op()

    def _resource_apply_sparse_duplicate_indices(self, grad: Any, var: tf.Variable, indices: Any, **kwargs: Any) -> Any:
        # Adam decays the moments of every row, so a sparse gradient saves nothing.
        rows = tf.IndexedSlices(grad, indices, tf.constant(var.shape.as_list()))
        return self._resource_apply_dense(rows, var, **kwargs)


class _Keras3Updates:
    def _backend_update_step(self: Any, grads: Any, variables: Any, learning_rate: Any) -> None:
        # Keras passes this argument on to each `update_step`, so it carries the coefficients, not the learning rate.
        coefficients = _coefficients(self.iterations, learning_rate, self.beta_1, self.beta_2, self.epsilon)
        super()._backend_update_step(grads, variables, coefficients)  # type: ignore[misc]

    def update_step(self: Any, gradient: Any, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        slots = [self._momentums, self._velocities, *([self._velocity_hats] if self.amsgrad else [])]
        index = self._get_variable_index(variable)
        _update(learning_rate, gradient, variable, *(slot[index].value for slot in slots))


_BASES: Any = (
    (_Keras2Updates, tf.keras.optimizers.legacy.Adam)
    if tf.keras.Model.__module__.startswith("tf_keras")
    else (_Keras3Updates, tf.keras.optimizers.Adam)
)


@serializable
class Adam(*_BASES):  # type: ignore[misc]
    """Takes the arguments, and keeps the state, of Keras' own Adam (`legacy.Adam` under `tf-keras`)."""
