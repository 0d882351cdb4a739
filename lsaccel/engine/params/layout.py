"""Where a model's parameters lie in the flat buffers: in the order in which their gradients get done."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from lsaccel.blocks.model import Model
from lsaccel.engine.params.binding import Weights
from lsaccel.engine.params.flat import flat_of
from lsaccel.engine.params.weights import Bind, Weight, as_tensors, parameters_in
from lsaccel.ops.contract import Parameter

Describe = Callable[[Bind], Model]
Group = tuple[torch.nn.Parameter, ...]


class _Outline(Weights):
    """Notes which tensors each handle stands for, and copies none."""

    def _value(self, weights: Sequence[Weight], dtype: torch.dtype) -> torch.Tensor:
        return as_tensors(weights)[0]


def parameter_groups(describe: Describe) -> list[Group]:
    """What a module's `parameter_groups()` returns, for `flatten`."""
    weights = _Outline()
    model = describe(weights)
    groups = _groups(weights)
    done_after = _done_after(model, groups)
    return [groups[handle] for handle in sorted(groups, key=done_after.__getitem__)]


def final_offsets(model: Model, weights: Weights) -> dict[int, int]:
    """By the id of each part of the backward pass: how much of the first flat buffer is final once it is done."""
    groups, places = _groups(weights), []
    for handle, done in _done_after(model, groups).items():
        for parameter in groups[handle]:
            if parameter.requires_grad and (flat := flat_of(parameter)) is not None and flat.comes_first:
                places.append((done, flat.offset(parameter), parameter.numel()))
    end = max((start + size for _, start, size in places), default=0)
    return {
        id(part): min((start for done, start, _ in places if done > index), default=end)
        for index, part in enumerate(_parts(model))
    }


def _groups(weights: Weights) -> dict[Parameter, Group]:
    groups = {
        handle: tuple(weight for weight in group if isinstance(weight, torch.nn.Parameter))
        for handle, group in weights.groups.items()
    }
    return {handle: group for handle, group in groups.items() if group}


def _parts(model: Model) -> list[object]:
    """What the backward passes yield, in their order."""
    encoder = () if model.encoder is None else model.encoder.stack.layers[::-1]
    return [model.projection, *model.decoder.stack.layers[::-1], model.decoder.stack.memory, *encoder]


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
