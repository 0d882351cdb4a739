"""What a stack asks of the branches of its layers, which work on `[rows, width]` tensors.

A branch stops before the bias of its `output` product: the stack fuses that with dropout, the residual and the norm.
Where `input` or `output` runs in FP8, `x` or `d_branch` may come as a `Source`, which that product casts.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from lsaccel.blocks.linear import Linear
from lsaccel.ops.attention import Spans
from lsaccel.ops.contract import NO_DROPOUT, Backend, Dropout, Tensor
from lsaccel.ops.fp8.kv_gradient import KvGradient
from lsaccel.ops.layer_norm import Norm

Saved = tuple[Tensor, ...]
Tap = tuple[int, int]  # the residual stream after a sublayer: its layer, and its position in that layer


@dataclass
class Context:
    """What one pass through a stack needs besides its input."""

    spans: Spans | None = None  # of self-attention
    seed: Tensor | None = None  # None turns all dropout off
    first_site: int = 0  # passes that share a seed keep their masks apart by this
    cross_spans: Spans | None = None
    memory_kv: Tensor | None = None  # the keys and values of every cross-attention, side by side
    d_memory_kv: Tensor | None = None  # their gradient; give a buffer if there is more than one
    fp8_kv: KvGradient | None = None  # if given, that gradient is written here instead
    gates: Tensor | None = None  # for LayerDrop: int32, and zero for each layer that is left out
    taps: dict[Tap, Tensor] = field(default_factory=dict)  # the forward pass fills in the keys that it finds here
    d_taps: dict[Tap, Tensor] = field(default_factory=dict)  # their gradients, for the backward pass

    def dropout(self, rate: float, site: int) -> Dropout:
        return NO_DROPOUT if self.seed is None else Dropout(rate, self.seed, self.first_site + site)


class Place(NamedTuple):
    """Where in its stack a sublayer is."""

    layer: int
    site: int


class Sublayer(Protocol):
    """A branch of a layer. Each kind is a `NamedTuple`, so that the engine can find its parameters."""

    @property
    def norm(self) -> Norm:
        """Applied before the branch under pre-norm, and after its residual otherwise."""

    @property
    def input(self) -> Linear | None:
        """The branch's first product, unless more than that reads `x`."""

    @property
    def output(self) -> Linear:
        """The branch's last product."""

    @property
    def dropout(self) -> float:
        """The rate for the branch's output."""

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        """Returns the branch, without the bias of `output`, and the tensors that `backward` needs."""

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        """Returns the gradient of `x`, and adds to those of the parameters."""
