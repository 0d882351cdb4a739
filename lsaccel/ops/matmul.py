"""The gradients of the parameters of `y = x @ weight.T + bias`."""

from __future__ import annotations

from lsaccel.ops.column_sum import add_column_sums
from lsaccel.ops.contract import Backend, Parameter, Tensor
from lsaccel.ops.product.weight_gradients import Pending, joins_batch


def add_bias_gradient(backend: Backend, x: Tensor | None, d_y: Tensor, bias: Parameter | None) -> None:
    if bias is not None and bias.trainable:
        with backend.aside(*(each for each in (x, d_y) if each is not None)):  # on the weight's branch
            add_column_sums(backend, d_y, bias)


def add_weight_gradient(backend: Backend, x: Tensor, d_y: Tensor, weight: Parameter) -> None:
    """Adds `d_y.T @ x`."""
    if weight.trainable and not joins_batch(Pending(weight, d_y, x)):
        with backend.aside(x, d_y):
            weight.gradient = backend.matmul(d_y, x, transpose_a=True, into=weight.gradient, accumulate=weight.filled)
        weight.filled = True
