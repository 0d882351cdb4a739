"""The three matrix products of `y = x @ weight.T + bias`, which the backend's library runs.

A weight is `[outputs, inputs]`, or `[inputs, outputs]` with `inputs_first`.
"""

from __future__ import annotations

from lsaccel.ops.column_sum import add_column_sums
from lsaccel.ops.contract import Backend, Parameter, Tensor
from lsaccel.ops.product.weight_gradients import Pending, joins_batch


def matmul_forward(
    backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, into: Tensor | None, inputs_first: bool = False
) -> Tensor:
    return backend.matmul(x, weight, transpose_b=not inputs_first, bias=bias, into=into)


def matmul_backward(
    backend: Backend,
    x: Tensor,
    d_y: Tensor,
    weight: Parameter,
    bias: Parameter | None,
    into: Tensor | None,
    accumulate: bool,
    inputs_first: bool = False,
) -> Tensor:
    """Returns the gradient of `x`, plus `into` with `accumulate`, and adds to those of the weight and the bias."""
    if bias is not None:
        with backend.aside(x, d_y):
            add_column_sums(backend, d_y, bias)
    add_weight_gradient(backend, *((d_y, x) if inputs_first else (x, d_y)), weight)
    return backend.matmul(d_y, weight.value, transpose_b=inputs_first, into=into, accumulate=accumulate)


def add_weight_gradient(backend: Backend, x: Tensor, d_y: Tensor, weight: Parameter) -> None:
    """Adds `d_y.T @ x`."""
    if weight.trainable and not joins_batch(Pending(weight, d_y, x)):
        with backend.aside(x, d_y):
            weight.gradient = backend.matmul(d_y, x, transpose_a=True, into=weight.gradient, accumulate=weight.filled)
        weight.filled = True
