"""A matrix product with a bias, and its gradients."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.ops.contract import Backend, Parameter, Tensor, value_of
from lsaccel.ops.matmul import matmul_backward, matmul_forward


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
        return matmul_forward(backend, x, self.weight.value, value_of(self.bias), into, self.inputs_first)

    def backward(
        self, backend: Backend, x: Tensor, d_y: Tensor, into: Tensor | None = None, accumulate: bool = False
    ) -> Tensor:
        """Returns the gradient of `x`, plus `into` with `accumulate`, and adds to those of the weight and the bias."""
        return matmul_backward(backend, x, d_y, self.weight, self.bias, into, accumulate, self.inputs_first)
