"""The feed-forward sublayer."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.blocks.linear import Activation, Linear
from lsaccel.blocks.sublayer import Context, Place, Saved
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

    @property
    def input(self) -> Linear:
        return self.expand

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        activation = self._activation(context, place)
        hidden, x, kept = self.expand.forward_activated(backend, x, activation, self.output)
        branch, hidden = self.output.without_bias().forward_saving(backend, hidden, masks=activation.dropout.moved(1))
        return branch, (x, kept, hidden)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        (x, kept, hidden), activation = saved, self._activation(context, place)
        d_expanded = self.output.backward_activated(backend, hidden, kept, d_branch, activation, self.expand)
        return self.expand.without_bias().backward(backend, x, d_expanded, masks=activation.dropout)

    def _activation(self, context: Context, place: Place) -> Activation:
        return Activation(self.activation, context.dropout(self.activation_dropout, place.site), self.gated)
