"""LayerDrop by gates in device memory, so that one graph serves every choice of layers.

Every layer runs. One whose gate is shut passes its input on, and its parameters get gradients of zero.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import NamedTuple

from lsaccel.blocks.stack import Stack, Tape, finish
from lsaccel.blocks.sublayer import Context, Sublayer
from lsaccel.ops.contract import Backend, Tensor
from lsaccel.ops.gate import apply_gate


class LayerDropStack(NamedTuple):
    """Runs as `stack` does, but a layer at a time: a layer that may be left out cannot apply the next one's norm."""

    stack: Stack

    def forward(self, backend: Backend, x: Tensor, context: Context, *, keep: bool = True) -> tuple[Tensor, Tape]:
        tapes = []
        for index in range(len(self.stack.layers)):
            keeps = keep and index >= self.stack.frozen_layers
            output, tape = self._layer(index).forward(backend, x, context, keep=keeps)
            x = apply_gate(backend, context.gates, index, output, x)
            if keeps:
                tapes.append(tape)
        output, tape = self._final_norm().forward(backend, x, context, keep=keep)
        return output, Tape(tapes, tape.lone_norm)

    def backward_by_layer(
        self, backend: Backend, d_output: Tensor, tape: Tape, context: Context
    ) -> Generator[Sequence[Sublayer], None, Tensor]:
        d_x = self._final_norm().backward(backend, d_output, Tape([], tape.lone_norm), context)
        for index in reversed(range(self.stack.frozen_layers, len(self.stack.layers))):
            d_layer = apply_gate(backend, context.gates, index, d_x, None)
            d_layer = finish(self._layer(index).backward_by_layer(backend, d_layer, tape.layers.pop(), context))
            d_x = apply_gate(backend, context.gates, index, d_layer, d_x)
            yield self.stack.layers[index]
        return d_x

    def _layer(self, index: int) -> Stack:
        stack = self.stack._replace(final_norm=None, output_is_cast=False, frozen_layers=0)
        return stack._replace(layers=[stack.layers[index]], first_layer=stack.first_layer + index)

    def _final_norm(self) -> Stack:
        return self.stack._replace(layers=[], frozen_layers=0)
