"""A matrix product with a bias, and its gradients."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.ops.contract import Backend, Parameter, Tensor, value_of
from lsaccel.ops.fp8.cast import Factors, Scaled, cast_gradient, cast_input
from lsaccel.ops.fp8.matmul import fp8_matmul_backward, fp8_matmul_forward
from lsaccel.ops.matmul import matmul_backward, matmul_forward


class Linear(NamedTuple):
    """With `fp8`, `x` and `d_y` may also come as a `Source`, or as the `Factors` that a kernel has written."""

    weight: Parameter  # [outputs, inputs], or [inputs, outputs] with `inputs_first`
    bias: Parameter | None = None
    inputs_first: bool = False
    fp8: bool = False

    @property
    def outputs(self) -> int:
        return self.weight.value.shape[self.inputs_first]

    def without_bias(self) -> Linear:
        """For a product whose bias, and its gradient, the next kernel takes over."""
        return Linear(self.weight, None, self.inputs_first, self.fp8)

    def forward(self, backend: Backend, x: Tensor, into: Tensor | None = None) -> Tensor:
        return self.forward_saving(backend, x, into)[0]

    def forward_saving(self, backend: Backend, x: Tensor, into: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Also returns the form of `x` that `backward` takes at the least cost."""
        weight, bias = self.weight.value, value_of(self.bias)
        if not self.fp8:
            return matmul_forward(backend, x, weight, bias, into, self.inputs_first), x
        factors = x if isinstance(x, Factors) else cast_input(backend, x, self.weight.value)
        return fp8_matmul_forward(backend, factors, backend.dtype(weight), bias, into), factors.by_columns

    def backward(
        self, backend: Backend, x: Tensor, d_y: Tensor, into: Tensor | None = None, accumulate: bool = False
    ) -> Tensor:
        """Returns the gradient of `x`, plus `into` with `accumulate`, and adds to those of the weight and the bias."""
        if not self.fp8:
            return matmul_backward(backend, x, d_y, self.weight, self.bias, into, accumulate, self.inputs_first)
        if not isinstance(x, Scaled):
            x = cast_input(backend, x, self.weight.value).by_columns
        if not isinstance(d_y, Factors):
            d_y = cast_gradient(backend, d_y, self.weight.value, self.bias)
        return fp8_matmul_backward(backend, x, d_y, self.weight, into, accumulate)
