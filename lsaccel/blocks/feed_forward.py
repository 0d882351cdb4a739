"""The feed-forward sublayer. On Hopper a plain ReLU runs inside the two products that come before it."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.sublayer import Context, Place, Saved
from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.contract import Backend, Dropout, Tensor
from lsaccel.ops.fp8.activation import cast_activation, cast_activation_gradient
from lsaccel.ops.fp8.cast import Source, cast_with_next_weight
from lsaccel.ops.fp8.gated_activation import cast_gated, cast_gated_gradient
from lsaccel.ops.fp8.matmul import add_fp8_weight_gradient
from lsaccel.ops.fp8.relu_product import fp8_product_with_relu, fp8_product_with_relu_gradient
from lsaccel.ops.layer_norm import Norm
from lsaccel.ops.matmul import add_weight_gradient
from lsaccel.ops.product.relu import gains_by_fusing, product_with_relu, product_with_relu_gradient


class FeedForward(NamedTuple):
    expand: Linear
    output: Linear
    activation: str
    norm: Norm
    dropout: float = 0.0
    activation_dropout: float = 0.0
    gated: bool = False  # the second half of `expand`'s outputs multiplies the activated first half

    @property
    def input(self) -> Linear:
        return self.expand

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        activate = self._forward_fused if self._fuses_relu(backend, x) else self._forward_apart
        x, hidden, kept = activate(backend, x, context.dropout(self.activation_dropout, place.site))
        branch, hidden = self.output.without_bias().forward_saving(backend, hidden)
        return branch, (x, kept, hidden)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        x, kept, hidden = saved
        reverse = self._backward_fused if self._fuses_relu(backend, d_branch) else self._backward_apart
        d_expanded = reverse(backend, d_branch, hidden, kept, context.dropout(self.activation_dropout, place.site))
        return self.expand.without_bias().backward(backend, x, d_expanded)

    def _fuses_relu(self, backend: Backend, x: Tensor) -> bool:
        expand, output, x = self.expand, self.output, x.x if isinstance(x, Source) else x
        alike = expand.fp8 == output.fp8 and not (expand.inputs_first or output.inputs_first)
        return alike and self.activation == "relu" and not self.gated and gains_by_fusing(backend, x, expand.outputs)

    def _activation_writes_fp8(self) -> bool:
        return self.expand.fp8 and self.output.fp8

    # Each forward half returns the form of `x` that is saved, the activation's output, and what its gradient needs.

    def _forward_apart(self, backend: Backend, x: Tensor, dropout: Dropout) -> tuple[Tensor, Tensor, Tensor]:
        expanded, x = self.expand.without_bias().forward_saving(backend, x)
        options = self.expand.bias, self.activation, dropout
        if self._activation_writes_fp8():
            return x, *(cast_gated if self.gated else cast_activation)(
                backend, expanded, *options, self.output.weight.value
            )
        return x, *activation_forward(backend, expanded, *options, self.gated)

    def _forward_fused(self, backend: Backend, x: Tensor, dropout: Dropout) -> tuple[Tensor, Tensor, Tensor]:
        weight, bias = self.expand.weight.value, self.expand.bias
        if not self.expand.fp8:
            return x, *product_with_relu(backend, x, weight, bias, dropout)
        factors, next_weight = cast_with_next_weight(
            backend, x, self.expand.weight.value, self.output.weight.value, gradient=False
        )
        return factors.by_columns, *fp8_product_with_relu(
            backend, factors, backend.dtype(weight), bias, dropout, next_weight
        )

    # Each backward half returns the gradient of the activation's input.

    def _backward_apart(
        self, backend: Backend, d_branch: Tensor, hidden: Tensor, kept: Tensor, dropout: Dropout
    ) -> Tensor:
        d_hidden = self.output.without_bias().backward(backend, hidden, d_branch)
        options = kept, self.expand.bias, self.activation, dropout
        if self._activation_writes_fp8():
            cast = cast_gated_gradient if self.gated else cast_activation_gradient
            return cast(backend, d_hidden, *options, self.expand.weight.value)
        return activation_backward(backend, d_hidden, *options, self.gated)

    def _backward_fused(
        self, backend: Backend, d_branch: Tensor, hidden: Tensor, kept: Tensor, dropout: Dropout
    ) -> Tensor:
        weight, options = self.output.weight, (kept, self.expand.bias, dropout)
        if not self.output.fp8:
            add_weight_gradient(backend, hidden, d_branch, weight)
            return product_with_relu_gradient(backend, d_branch, weight.value, *options)
        factors, next_weight = cast_with_next_weight(
            backend, d_branch, self.output.weight.value, self.expand.weight.value, gradient=True
        )
        add_fp8_weight_gradient(backend, hidden, factors, weight)
        return fp8_product_with_relu_gradient(backend, factors, backend.dtype(weight.value), *options, next_weight)
