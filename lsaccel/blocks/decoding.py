"""Decoding: one new token for each hypothesis, through a stack whose sublayers remember the earlier ones.

Everything that changes between steps is in device memory, so one CUDA graph serves them all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context, Place, Saved, Sublayer
from lsaccel.ops.contract import Backend, Tensor
from lsaccel.ops.layer_norm import Norm

StateShape = tuple[tuple[int, ...], str]  # and the dtype
Branch = Callable[[Backend, Tensor, Context, Place], Tensor]


class Room(NamedTuple):
    """What a decoder's state must have room for."""

    rows: int  # hypotheses at once
    entries: int  # tokens stored, over all hypotheses and steps


class Step(NamedTuple):
    """Where a search stands. The integers are int32, and a row is one hypothesis."""

    index: Tensor  # [1]: how many tokens came before this one
    parents: Tensor  # [rows]: the previous step's row that each continues, or -1 for filler
    entries: Tensor  # [rows]: where a cache stores each new token, or -1 for filler and padding tokens
    ancestry: Tensor  # [2, room.rows, steps]: in half `index % 2`, the entries of each row's tokens so far
    sources: Tensor | None = None  # [rows, 2]: the span of each row's sentence in `memory_kv`
    memory_kv: Tensor | None = None
    scores: Tensor | None = None  # float [rows, heads, source length]: asks cross-attention for its scores


@runtime_checkable
class Stateful(Protocol):
    """A sublayer that looks beyond its own row. The others decode with their `forward`."""

    def state_shapes(self, room: Room, dtype: str) -> Sequence[StateShape]:
        """The state starts uninitialised. When the room grows, it is copied into the new tensors' leading corner."""

    def decode(self, backend: Backend, x: Tensor, state: Sequence[Tensor], step: Step) -> Tensor:
        """As `forward` without dropout, for one token a row. It updates `state` in place."""


class _Replaced(NamedTuple):
    """A sublayer with another function for its branch."""

    norm: Norm
    output: Linear
    branch: Branch
    dropout: float = 0.0
    input: None = None

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        return self.branch(backend, x, context, place), ()

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        raise RuntimeError("there is no backward pass through a decoding cache")


def with_branch(sublayer: Sublayer, branch: Branch) -> Sublayer:
    return _Replaced(sublayer.norm, sublayer.output, branch, sublayer.dropout)


def state_shapes(stack: Stack, room: Room, dtype: str) -> dict[tuple[int, int], Sequence[StateShape]]:
    """By layer and position in the layer."""
    return {
        (index, position): sublayer.state_shapes(room, dtype)
        for index, layer in enumerate(stack.layers)
        for position, sublayer in enumerate(layer)
        if isinstance(sublayer, Stateful)
    }


def at_step(
    stack: Stack, states: Mapping[tuple[int, int], Sequence[Tensor]], step: Step, scored_layer: int | None = None
) -> Stack:
    """The stack whose `forward` is this step. Only `scored_layer` writes `step.scores`."""

    def decoding(sublayer: Sublayer, index: int, position: int) -> Sublayer:
        if not isinstance(sublayer, Stateful):
            return sublayer
        state, own = states[index, position], step if index == scored_layer else step._replace(scores=None)
        return with_branch(sublayer, lambda backend, x, *_: sublayer.decode(backend, x, state, own))

    layers = [
        [decoding(sublayer, index, position) for position, sublayer in enumerate(layer)]
        for index, layer in enumerate(stack.layers)
    ]
    return stack._replace(layers=layers, recompute=False)
