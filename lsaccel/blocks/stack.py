"""A stack of encoder or decoder layers; a lone layer is a stack of one.

Two tensors flow between sublayers: `hidden`, the next branch's input, and `stream`, its residual.
One kernel makes both from the previous branch. Under pre-norm that kernel applies the norm of the
sublayer that follows, and under post-norm `hidden` and `stream` are the same tensor.

Before a product in FP8, that kernel leaves its last step to the product's cast, and under post-norm
to the next kernel of its kind too. `hidden` then holds the norm's statistics, and `stream` its input.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.sublayer import Context, Place, Saved, Sublayer
from lsaccel.ops.contract import Backend, Parameter, Tensor
from lsaccel.ops.fp8.layer_norm import dropped_source, normed_source
from lsaccel.ops.layer_norm import Deferred, Norm, layer_norm_backward, layer_norm_forward
from lsaccel.ops.product.weight_gradients import Batches

_SITES_PER_LAYER = 8  # two dropout masks for each of up to four sublayers


class Record(NamedTuple):
    """What the backward pass needs of one sublayer."""

    branch: Saved
    total: Tensor | None
    statistics: Tensor | None


class Tape(NamedTuple):
    """Saved tensors, in plain tuples and lists so that a framework can flatten them."""

    layers: list[Any]  # for each layer its records, or with `recompute` its inputs
    lone_norm: tuple[Tensor, ...]  # input and statistics of the norm that no sublayer ends in


class Offload(NamedTuple):
    """Moves a tensor off the device, and back."""

    store: Callable[[Tensor], Tensor]
    fetch: Callable[[Tensor], Tensor]


class Stack(NamedTuple):
    layers: Sequence[Sequence[Sublayer]]
    pre_norm: bool
    final_norm: Norm | None = None
    memory: Linear | None = None  # makes `Context.memory_kv`; the caller runs it, forward and backward
    recompute: bool = False  # keep only each layer's input, and run the layer again in the backward pass
    offload: Offload | None = None  # with `recompute`: where those inputs wait
    first_layer: int = 0  # for a piece of a larger stack, so that its layers keep their dropout masks and taps
    output_is_cast: bool = False  # only a product in FP8 reads the output, which may then be a `Source`
    frozen_layers: int = 0  # nothing in or before the first so many needs a gradient, so the backward pass stops there

    def forward(self, backend: Backend, x: Tensor, context: Context, *, keep: bool = True) -> tuple[Tensor, Tape]:
        """Returns the output and, with `keep`, a tape for `backward`. `x` is left as it is."""
        hidden = stream = x
        lone_norm: tuple[Tensor, ...] = ()
        if self.pre_norm and (norm := self._lone_norm()) is not None:
            hidden, _, statistics = layer_norm_forward(backend, x, norm, deferred=self._is_cast(0, 0))
            lone_norm = (x, statistics)
        layers: list[Any] = []
        for index in range(len(self.layers)):
            inputs = (hidden,) if hidden is stream else (hidden, stream)
            hidden, stream, records = self._layer_forward(backend, index, hidden, stream, context)
            if keep and self.recompute and index >= self.frozen_layers:
                layers.append(inputs if self.offload is None else tuple(map(self.offload.store, inputs)))
            elif keep and index >= self.frozen_layers:
                layers.append(records)
            del records
        if not self.pre_norm and (norm := self._lone_norm()) is not None:
            hidden, _, statistics = layer_norm_forward(backend, stream, norm, deferred=self.output_is_cast)
            lone_norm = (stream, statistics)
        if self.output_is_cast and (norm := self.final_norm or self._norm_before(len(self.layers), 0)) is not None:
            hidden = normed_source(backend, Deferred(stream, hidden, norm))
        return hidden, Tape(layers, lone_norm)

    def backward(self, backend: Backend, d_output: Tensor, tape: Tape, context: Context) -> Tensor:
        """Returns the gradient of `x`, and adds to those of the parameters and of `memory_kv`."""
        return finish(self.backward_by_layer(backend, d_output, Tape(list(tape.layers), tape.lone_norm), context))

    def backward_by_layer(
        self, backend: Backend, d_hidden: Tensor, tape: Tape, context: Context
    ) -> Generator[Sequence[Sublayer], None, Tensor]:
        """`backward`, yielding each layer once it is done. It empties the tape to free memory early."""
        norm, d_stream = self._lone_norm(), None
        total, statistics = tape.lone_norm or (None, None)
        batches, done = self._batches(backend), []
        if not self.pre_norm and norm is not None:
            d_hidden, _ = layer_norm_backward(backend, d_hidden, total, statistics, norm)
        for index in reversed(range(self.frozen_layers, len(self.layers))):
            records = tape.layers.pop()
            if self.recompute:
                inputs = records if self.offload is None else tuple(map(self.offload.fetch, records))
                records = self._layer_forward(backend, index, inputs[0], inputs[-1], context)[2]
                del inputs
            with batches.collecting():
                d_hidden, d_stream = self._layer_backward(backend, index, d_hidden, d_stream, records, context)
            del records
            done.append(self.layers[index])
            if not batches.are_waiting():
                yield from done
                done = []
        assert not done, "a layer left out the gradient of a weight that it describes"
        if self.frozen_layers:
            return None
        if self.pre_norm and norm is not None:
            return layer_norm_backward(backend, d_hidden, total, statistics, norm, d_stream=d_stream)[0]
        return add_gradients(backend, d_hidden, d_stream)

    def _batches(self, backend: Backend) -> Batches:
        layers = list(map(_weights_in, reversed(self.layers)))
        uses = Counter(itertools.chain(*layers))
        # A shared weight's other gradients may be under way on another stream.
        return Batches(backend, ([weight for weight in weights if uses[weight] == 1] for weights in layers))

    def _lone_norm(self) -> Norm | None:
        return self.layers[0][0].norm if self.pre_norm and self.layers else self.final_norm

    def _at(self, index: int, position: int) -> Sublayer | None:
        """The position after a layer's last is the next layer's first. After the stack's last there is None."""
        if index < len(self.layers) and position == len(self.layers[index]):
            index, position = index + 1, 0
        return self.layers[index][position] if index < len(self.layers) else None

    def _norm_after(self, index: int, position: int) -> Norm | None:
        normed = self._at(index, position + self.pre_norm)
        return self.final_norm if normed is None else normed.norm

    def _norm_before(self, index: int, position: int) -> Norm | None:
        """The one that makes the input of the sublayer at this place."""
        if position:
            return self._norm_after(index, position - 1)
        if index:
            return self._norm_after(index - 1, len(self.layers[index - 1]) - 1)
        return self._lone_norm() if self.pre_norm else None

    def _is_cast(self, index: int, position: int) -> bool:
        """Whether the input of the sublayer at this place, or of what follows the last, goes to a product in FP8."""
        if (sublayer := self._at(index, position)) is None:
            return self.output_is_cast and (self.pre_norm or self.final_norm is None)
        return sublayer.input is not None and sublayer.input.fp8

    def _layer_forward(
        self, backend: Backend, index: int, hidden: Tensor, stream: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, list[Record]]:
        records = []
        for position, sublayer in enumerate(self.layers[index]):
            place, norm = self._place(index, position), self._norm_after(index, position)
            if self._is_cast(index, position) and (earlier := self._norm_before(index, position)) is not None:
                normed = Deferred(stream, hidden, earlier)
                hidden, stream = normed_source(backend, normed), stream if self.pre_norm else normed
            branch, saved = sublayer.forward(backend, hidden, context, place)
            dropout = context.dropout(sublayer.dropout, place.site + 1)
            deferred = self._is_cast(index, position + 1)
            hidden, total, statistics = layer_norm_forward(
                backend, branch, norm, bias=sublayer.output.bias, residual=stream, dropout=dropout, deferred=deferred
            )
            stream = total if self.pre_norm or deferred else hidden
            if (place.layer, position) in context.taps:
                unfinished = deferred and not self.pre_norm
                context.taps[place.layer, position] = (
                    layer_norm_forward(backend, total, norm)[0] if unfinished else stream
                )
            records.append(Record(saved, None if norm is None else total, statistics))
        return hidden, stream, records

    def _layer_backward(
        self,
        backend: Backend,
        index: int,
        d_hidden: Tensor,
        d_stream: Tensor | None,
        records: Sequence[Record],
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        for position, sublayer in reversed(list(enumerate(self.layers[index]))):
            place, (saved, total, statistics) = self._place(index, position), records[position]
            if (d_tap := context.d_taps.get((place.layer, position))) is not None:
                d_stream = add_gradients(backend, d_tap, d_stream)
            dropout = context.dropout(sublayer.dropout, place.site + 1)
            d_branch, d_stream = layer_norm_backward(
                backend,
                d_hidden,
                total,
                statistics,
                self._norm_after(index, position),
                bias=sublayer.output.bias,
                d_stream=d_stream,
                stream_is_normed=not self.pre_norm,
                dropout=dropout,
                deferred=sublayer.output.fp8,
            )
            if sublayer.output.fp8:
                d_branch = dropped_source(backend, d_stream, dropout)
            d_hidden = sublayer.backward(backend, d_branch, saved, context, place)
        return d_hidden, d_stream

    def _place(self, index: int, position: int) -> Place:
        layer = self.first_layer + index
        # The sites below _SITES_PER_LAYER are left for the embedding.
        return Place(layer, (layer + 1) * _SITES_PER_LAYER + 2 * position)


def _weights_in(layer: Sequence[Any]) -> list[Parameter]:
    """Those of the layer's products in 16 bits."""
    products = (part for sublayer in layer for part in sublayer if isinstance(part, Linear) and not part.fp8)
    return [product.weight for product in products if isinstance(product.weight, Parameter)]


def add_gradients(backend: Backend, first: Tensor, second: Tensor | None) -> Tensor:
    return first if second is None else layer_norm_backward(backend, first, None, None, None, d_stream=second)[0]


def finish(steps: Generator[Any, None, Tensor]) -> Tensor:
    """Runs a backward pass through all its pauses, and returns its result."""
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            return finished.value
