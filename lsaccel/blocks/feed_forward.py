"""The feed-forward sublayer."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.sublayer import Context, Place, Saved
from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.contract import Backend, Tensor
from lsaccel.ops.fp8.activation import cast_activation, cast_activation_gradient
from lsaccel.ops.layer_norm import Norm


class FeedForward(NamedTuple):
    expand: Linear
    output: Linear
    activation: str
    norm: Norm
    dropout: float = 0.0
    activation_dropout: float = 0.0
    gated: bool = False  # the second half of `expand`'s outputs multiplies the activated first half

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        expanded, x = self.expand.without_bias().forward_saving(backend, x)
        options = self.expand.bias, self.activation, context.dropout(self.activation_dropout, place.site)
        if self._activation_writes_fp8():
            hidden, kept = cast_activation(backend, expanded, *options, self.output.weight.value)
        else:
            hidden, kept = activation_forward(backend, expanded, *options, self.gated)
        del expanded
        branch, hidden = self.output.without_bias().forward_saving(backend, hidden)
        return branch, (x, kept, hidden)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        x, kept, hidden = saved
        d_hidden = self.output.without_bias().backward(backend, hidden, d_branch)
        options = self.expand.bias, self.activation, context.dropout(self.activation_dropout, place.site)
        if self._activation_writes_fp8():
            d_expanded = cast_activation_gradient(backend, d_hidden, kept, *options, self.expand.weight.value)
        else:
            d_expanded = activation_backward(backend, d_hidden, kept, *options, self.gated)
        return self.expand.without_bias().backward(backend, x, d_expanded)

    def _activation_writes_fp8(self) -> bool:
        return self.expand.fp8 and self.output.fp8 and not self.gated
