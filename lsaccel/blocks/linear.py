"""A matrix product with a bias, and its gradients."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.ops.column_sum import add_column_sums
from lsaccel.ops.contract import Backend, Parameter, Tensor, value_of


class Linear(NamedTuple):
    weight: Parameter  # [outputs, inputs], or [inputs, outputs] with `inputs_first`
    bias: Parameter | None = None
    inputs_first: bool = False

    @property
    def outputs(self) -> int:
        return self.weight.value.shape[self.inputs_first]

    def without_bias(self) -> Linear:
        """For a product whose bias, and its gradient, the next kernel takes over."""
        return Linear(self.weight, None, self.inputs_first)

    def forward(self, backend: Backend, x: Tensor, into: Tensor | None = None) -> Tensor:
        weight = self.weight.value
        return backend.matmul(x, weight, transpose_b=not self.inputs_first, bias=value_of(self.bias), into=into)

    def backward(
        self, backend: Backend, x: Tensor, d_y: Tensor, into: Tensor | None = None, accumulate: bool = False
    ) -> Tensor:
        """Returns the gradient of `x`, plus `into` with `accumulate`, and adds to those of the weight and the bias."""
        weight = self.weight
        with backend.aside(x, d_y):
            add_column_sums(backend, d_y, self.bias)
            if weight.trainable:
                factors = (x, d_y) if self.inputs_first else (d_y, x)
                weight.gradient = backend.matmul(
                    *factors, transpose_a=True, into=weight.gradient, accumulate=weight.filled
                )
                weight.filled = True
        return backend.matmul(d_y, weight.value, transpose_b=self.inputs_first, into=into, accumulate=accumulate)
