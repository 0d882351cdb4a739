"""The feed-forward sublayer."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.sublayer import Context, Place, Saved
from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.contract import Backend, Tensor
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
        expanded = self.expand.without_bias().forward(backend, x)
        dropout = context.dropout(self.activation_dropout, place.site)
        hidden, kept = activation_forward(backend, expanded, self.expand.bias, self.activation, dropout, self.gated)
        return self.output.without_bias().forward(backend, hidden), (x, kept, hidden)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        x, kept, hidden = saved
        d_hidden = self.output.without_bias().backward(backend, hidden, d_branch)
        dropout = context.dropout(self.activation_dropout, place.site)
        d_expanded = activation_backward(
            backend, d_hidden, kept, self.expand.bias, self.activation, dropout, self.gated
        )
        return self.expand.without_bias().backward(backend, x, d_expanded)
