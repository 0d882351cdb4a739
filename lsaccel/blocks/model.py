"""The description of a whole model: what a toolkit supplies, and the engine runs."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import NamedTuple

from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.layer_drop import LayerDropStack
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack, Tape, add_gradients
from lsaccel.blocks.sublayer import Context, Saved, Sublayer, Tap
from lsaccel.ops.contract import Backend, Tensor
from lsaccel.ops.dropout import apply_dropout

INPUT: Tap = (-1, 0)  # the residual stream before the first layer
_OUTPUT_SITE = 1  # the embedding's is 0
MEMORY_SITE, PROJECTION_SITE = 2, 3  # for the adapters of `Stack.memory` and `Model.projection`


class Input(NamedTuple):
    """What a side starts from: ids and positions if it has an embedding, and features otherwise."""

    ids: Tensor | None = None
    positions: Tensor | None = None
    features: Tensor | None = None


class Side(NamedTuple):
    """An encoder or a decoder, or a run of its layers."""

    embedding: Embedding | None
    stack: Stack
    first_position: int = 0  # the position table's row for a sentence's first token
    output_dropout: float = 0.0  # after the final norm

    def forward(
        self, backend: Backend, given: Input, context: Context, keep: bool
    ) -> tuple[Tensor, tuple[Saved, Tape]]:
        """Returns the output and, with `keep`, what `backward` needs."""
        x, embedded = given.features, Saved()
        if self.embedding is not None:
            x, embedded = self.embedding.forward(backend, given.ids, given.positions, context)
        if INPUT in context.taps:
            context.taps[INPUT] = x
        output, tape = self._layers(context).forward(backend, x, context, keep=keep)
        return self._drop_output(backend, output, context), (embedded, tape)

    def backward(
        self, backend: Backend, d_output: Tensor, given: Input, saved: tuple[Saved, Tape], context: Context
    ) -> Generator[Sequence[Sublayer], None, Tensor]:
        """Yields each layer once it is done, and returns the gradient of the first layer's input if it gets there."""
        embedded, tape = saved
        d_output = self._drop_output(backend, d_output, context)
        d_x = yield from self._layers(context).backward_by_layer(backend, d_output, tape, context)
        if self.stack.frozen_layers:
            return None
        d_x = add_gradients(backend, d_x, context.d_taps.get(INPUT))
        if self.embedding is not None:
            self.embedding.backward(backend, d_x, given.ids, given.positions, embedded, context)
        return d_x

    def _drop_output(self, backend: Backend, x: Tensor, context: Context) -> Tensor:
        dropout = context.dropout(self.output_dropout, _OUTPUT_SITE)
        return apply_dropout(backend, x, dropout) if dropout.rate else x

    def _layers(self, context: Context) -> Stack | LayerDropStack:
        return self.stack if context.gates is None else LayerDropStack(self.stack)


class Model(NamedTuple):
    """Without an encoder, the decoder is given what it attends to. Without a projection there is no loss."""

    encoder: Side | None
    decoder: Side
    projection: Linear | None = None
    feature_scale: float = 1.0  # multiplies the decoder's output before the projection

    @property
    def head(self) -> Linear:
        """The projection of a model that must have one."""
        assert self.projection is not None
        return self.projection
