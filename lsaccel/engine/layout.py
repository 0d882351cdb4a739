"""Where a model's parameters lie in the flat buffers: in the order in which their gradients get done."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence

import torch

from lsaccel.blocks.model import Model
from lsaccel.engine.batch import SOURCE
from lsaccel.engine.binding import FixedWeights
from lsaccel.engine.flat import FlatParameters
from lsaccel.engine.fp8_copies import WeightCopies, copies_for
from lsaccel.engine.weights import Bind, parameters_in
from lsaccel.ops.contract import Parameter

_GRAD = operator.attrgetter("grad")

Describe = Callable[[Bind], Model]
Group = tuple[torch.nn.Parameter, ...]


class _Outline(FixedWeights):
    """Notes which tensors each handle stands for, and copies none."""

    def _value(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[0]


def parameter_groups(describe: Describe) -> list[Group]:
    """What a module's `parameter_groups()` returns, for `flatten`."""
    weights = _Outline()
    model = describe(weights)
    groups = _groups(weights)
    done_after = _done_after(model, groups)
    return [groups[handle] for handle in sorted(groups, key=done_after.__getitem__)]


class FlatModel:
    """A described model whose gradients go straight into the flat buffer.

    Under autocast (`dtype`) the backward pass writes them to a 16-bit buffer first, and `deliver` brings them over.
    """

    def __init__(self, describe: Describe, flat: FlatParameters, dtype: torch.dtype | None = None) -> None:
        self.flat, self.weights = flat, FixedWeights(dtype)
        self.model = model = describe(self.weights)
        self.weights.seal()
        groups = _groups(self.weights)
        self.writes_in_place = dtype in (None, flat.values.dtype)
        self._written = flat.gradients if self.writes_in_place else torch.zeros_like(flat.gradients, dtype=dtype)
        for handle, group in groups.items():
            handle.gradient = flat.joined(self._written, group)
        decoder = model.decoder._replace(stack=model.decoder.stack._replace(memory=None))
        self.fp8_copies: WeightCopies | None = None
        self._rows_tried = 0  # of the largest batch that was asked to pay for copies
        self._decoder_handles = set(parameters_in((decoder, model.projection)))
        self._parameters = [parameter for group in groups.values() for parameter in group]
        views = dict(zip(map(id, flat.parameters), flat.gradient_views, strict=True))
        self._gradients = [(p, views[id(p)]) for p in self._parameters if p.requires_grad]
        self._frozen = [p for p in self._parameters if not p.requires_grad]
        self.end = max(flat.offset(parameter) + parameter.numel() for parameter in self._parameters)
        starts = [(done, flat.offset(groups[handle][0])) for handle, done in _done_after(model, groups).items()]
        self._final_after = {
            id(part): min(start for done, start in starts if done > index) for index, part in enumerate(_parts(model))
        }

    def any_trainable(self) -> bool:
        return bool(self._gradients)

    def prepare_fp8(self, custody: object | None, rows: Sequence[int], max_tokens: int | None) -> None:
        """Comes before each pass in FP8. The first batch that saves enough memory decides on copies of the weights."""
        if max_tokens is not None:
            # Batches far below `max_tokens` may be limited by something else, and would save less.
            rows = [max_tokens if max_tokens <= 2 * max(rows) else 0] * len(rows)
        if self.fp8_copies is None and custody is not None and sum(rows) > self._rows_tried:
            self.fp8_copies, self._rows_tried = copies_for(self.model, self.weights.groups, self.flat, rows), sum(rows)
        if self.fp8_copies is not None:
            self.fp8_copies.follow(custody)

    def final_after(self, part: object) -> int:
        """How many elements at the front of the gradient buffer are final once `part` is done."""
        return self._final_after[id(part)]

    def holds_gradients(self) -> bool:
        return any(map(operator.is_not, map(_GRAD, self._parameters), itertools.repeat(None)))

    def gather_gradients(self) -> None:
        """Brings earlier gradients into the flat buffer, for a backward pass that adds to them."""
        self.flat.gather_gradients()
        for parameter in self._frozen:  # the pass also writes the part of one that is stacked with trainable ones
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def expect_gradients(self, side: int, accumulate: bool) -> None:
        """Tells the handles whether the side's backward pass adds to their gradients or overwrites them."""
        for handle in self.weights.groups:  # the encoder's pass comes second, and may share a table with the decoder
            handle.filled = accumulate or (side == SOURCE and handle in self._decoder_handles)

    def deliver(self, start: int, end: int, accumulate: bool) -> None:
        if not self.writes_in_place and start < end:
            gradients, written = self.flat.gradients[start:end], self._written[start:end]
            gradients.add_(written) if accumulate else gradients.copy_(written)

    def attach_gradients(self, used: Collection[int] | None) -> None:
        for parameter, view in self._gradients:
            if used is None or id(parameter) in used:
                parameter.grad = view


def _groups(weights: FixedWeights) -> dict[Parameter, Group]:
    groups = {
        handle: tuple(weight for weight in group if isinstance(weight, torch.nn.Parameter))
        for handle, group in weights.groups.items()
    }
    if any(handle.trainable and len(group) < len(weights.groups[handle]) for handle, group in groups.items()):
        raise ValueError("flat buffers hold whole parameters: neither slices of them, nor constants stacked with them")
    return {handle: group for handle, group in groups.items() if group}


def _parts(model: Model) -> list[object]:
    """What the backward passes yield, in their order."""
    encoder = () if model.encoder is None else (model.decoder.stack.memory, *model.encoder.stack.layers[::-1])
    return [model.projection, *model.decoder.stack.layers[::-1], *encoder]


def _done_after(model: Model, handles: Collection[Parameter]) -> dict[Parameter, int]:
    """For each handle, the index of the part that completes its gradient."""
    parts = _parts(model)
    # Tables and vectors count as done only at the end: a layer's first norm is finished by the layer before.
    done_after = dict.fromkeys(handles, len(parts))
    for index, part in enumerate(parts):
        done_after.update((each, index) for each in parameters_in(part) if each in handles and each.value.dim() > 1)
    for side in filter(None, (model.encoder, model.decoder)):
        done_after.update((each, len(parts)) for each in parameters_in(side.embedding) if each in handles)
    return done_after
