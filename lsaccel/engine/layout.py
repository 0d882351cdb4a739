"""Where a model's parameters lie in the flat buffers: in the order in which their gradients get done."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

from lsaccel.engine.flat import FlatParameters
from lsaccel.engine.passes import Model
from lsaccel.engine.weights import Bind, parameters_in, stacked
from lsaccel.ops.contract import Parameter

# These run over hundreds of parameters at every step, so their loops stay in C.
_GRAD, _REQUIRES_GRAD = operator.attrgetter("grad"), operator.attrgetter("requires_grad")

Describe = Callable[[Bind], Model]
Group = tuple[torch.nn.Parameter, ...]


class _Binding:
    """A model described with one handle for each distinct group of tensors."""

    def __init__(self, describe: Describe, make_handle: Callable[[Any], Parameter]) -> None:
        handles: dict[tuple[int, ...], Parameter] = {}
        self.groups: dict[Parameter, Group] = {}

        def bind(*tensors: Any) -> Parameter | None:
            if tensors[0] is None:
                return None
            if not isinstance(tensors[0], torch.nn.Parameter):
                return Parameter(stacked(tensors), trainable=False)
            key = tuple(map(id, tensors))
            if key not in handles:
                handles[key] = make_handle(tensors)
                self.groups[handles[key]] = tensors
            return handles[key]

        self.model = model = describe(bind)
        encoder = () if model.encoder is None else (model.decoder.stack.memory, *model.encoder.stack.layers[::-1])
        # The parts that the backward passes yield, in their order.
        self.parts = [model.projection, *model.decoder.stack.layers[::-1], *encoder]
        # Tables and vectors count as done only at the end: a layer's first norm is finished by the layer before.
        self.done_after = dict.fromkeys(self.groups, len(self.parts))
        for index, part in enumerate(self.parts):
            self.done_after.update(
                (handle, index) for handle in parameters_in(part) if handle in self.groups and handle.value.dim() > 1
            )
        for side in filter(None, (model.encoder, model.decoder)):
            self.done_after.update(dict.fromkeys(self.groups.keys() & parameters_in(side.embedding), len(self.parts)))


def parameter_groups(describe: Describe) -> list[Group]:
    """What a module's `parameter_groups()` returns, for `flatten`."""
    binding = _Binding(describe, lambda group: Parameter(group[0]))
    return [binding.groups[handle] for handle in sorted(binding.groups, key=binding.done_after.__getitem__)]


class FlatModel:
    """A model whose handles are views of the flat values and gradients."""

    def __init__(self, describe: Describe, flat: FlatParameters) -> None:
        def make_handle(group: Group) -> Parameter:
            trainable = any(parameter.requires_grad for parameter in group)
            return Parameter(flat.joined(flat.values, group), trainable, flat.joined(flat.gradients, group))

        binding = _Binding(describe, make_handle)
        self.flat, self.model = flat, binding.model
        self._handles = list(binding.groups)
        model = self.model
        self._decoder_handles = set(parameters_in((model.decoder.embedding, model.decoder.stack._replace(memory=None))))
        self._decoder_handles.update(parameters_in(model.projection))
        self._parameters = [parameter for group in binding.groups.values() for parameter in group]
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        views = dict(zip(map(id, flat.parameters), flat.gradient_views, strict=True))
        self._gradients = [(p, views[id(p)]) for p in self._parameters if p.requires_grad]
        starts = [(done, flat.offset(binding.groups[handle][0])) for handle, done in binding.done_after.items()]
        self._final_after = {
            id(part): min(start for done, start in starts if done > index) for index, part in enumerate(binding.parts)
        }

    def current(self) -> bool:
        return self.flat.intact() and list(map(_REQUIRES_GRAD, self._parameters)) == self._trainable

    def any_trainable(self) -> bool:
        return bool(self._gradients)

    def final_after(self, part: object) -> int:
        """How many elements at the front of the gradient buffer are final once `part` is done."""
        return self._final_after[id(part)]

    def holds_gradients(self) -> bool:
        return any(map(operator.is_not, map(_GRAD, self._parameters), itertools.repeat(None)))

    def expect_gradients(self, accumulate: bool, after_decoder: bool) -> None:
        """Tells the handles whether the next backward pass adds to their gradients or overwrites them."""
        for handle in self._handles:
            handle.filled = accumulate or (after_decoder and handle in self._decoder_handles)

    def attach_gradients(self) -> None:
        for parameter, view in self._gradients:
            parameter.grad = view
