"""The handles behind a description, and where each one's value comes from."""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch

from lsaccel.blocks.attention import CrossAttention
from lsaccel.blocks.model import Side
from lsaccel.engine.batch.tokens import Kept
from lsaccel.engine.params.frozen import FrozenShadows
from lsaccel.engine.params.storage import side_by_side, stacked
from lsaccel.engine.params.weights import Slice, Weight, as_tensors, parameters_in, tensor_of
from lsaccel.engine.torch_private import address, foreach_copy
from lsaccel.errors import UserError
from lsaccel.ops.adapters.low_rank import LowRank
from lsaccel.ops.contract import Parameter

# This runs over hundreds of parameters at every step, so its loop stays in C.
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class ComputedWeightError(UserError):
    """A weight is the result of other autograd operations, which a graph would not run again."""


class Weights:
    """A `Bind` for one forward and backward pass, whose gradients go to autograd. `dtype` is autocast's."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype
        self.groups: dict[Parameter, Sequence[Weight]] = {}
        self._handles: dict[Hashable, Parameter] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._ids_by_layer: dict[int, set[int]] = {}

    def __call__(self, *weights: Any, dtype: torch.dtype | None = None) -> Any:
        if weights[0] is None:
            return None
        dtype = dtype or self.dtype or tensor_of(weights[0]).dtype
        key = (dtype, *map(_identity, weights))
        if key not in self._handles:
            return self._add(key, weights, dtype)
        return self._handles[key]

    def tensors(self) -> list[torch.Tensor]:
        """Each tensor that was bound, once."""
        return list(self._tensors.values())

    def take_gradients(self, used: Collection[int] | None = None) -> list[torch.Tensor | None]:
        """A gradient for each of `tensors()` whose id is `used`. The handles are then ready for another pass."""
        return self.by_tensor(self._gradients(), used)

    def by_tensor(
        self, gradients: Iterable[tuple[Weight, torch.Tensor]], used: Collection[int] | None = None
    ) -> list[torch.Tensor | None]:
        """Joins the gradients of slices, and adds up those of a tensor that was bound more than once."""
        whole: dict[int, torch.Tensor] = {}
        slices: dict[int, dict[int, torch.Tensor]] = {}
        for weight, gradient in gradients:
            if isinstance(weight, Slice):
                table, key = slices.setdefault(id(weight.tensor), {}), weight.start
            else:
                table, key = whole, id(weight)
            table[key] = table[key] + gradient if key in table else gradient
        for key, pieces in slices.items():
            whole[key] = torch.cat([pieces[start] for start in sorted(pieces)])
        return [whole.get(key) if used is None or key in used else None for key in self._tensors]

    def used_by(self, side: Side, kept: Kept) -> set[int]:
        """The ids of the tensors that the side depends on, once LayerDrop has chosen."""
        stack = side.stack
        used = self.ids_in((side.embedding, stack._replace(layers=[], memory=None)))
        for index, layer in enumerate(stack.layers):
            if id(layer) not in self._ids_by_layer:
                self._ids_by_layer[id(layer)] = self.ids_in(layer) | self._ids_in_memory(side, layer)
            if kept is None or kept[index]:
                used |= self._ids_by_layer[id(layer)]
        return used

    def ids_in(self, description: object) -> set[int]:
        return {id(tensor_of(weight)) for handle in parameters_in(description) for weight in self.groups[handle]}

    def _ids_in_memory(self, side: Side, layer: Sequence[object]) -> set[int]:
        """One product makes every layer's keys and values. These are the weights of this layer's rows in it."""
        ids, memory = set(), side.stack.memory
        for cross in (sublayer for sublayer in layer if isinstance(sublayer, CrossAttention)):
            assert memory is not None
            for handle in parameters_in((memory.bias, memory.weight if isinstance(memory.weight, Parameter) else None)):
                row = 0
                for weight, tensor in zip(self.groups[handle], as_tensors(self.groups[handle]), strict=True):
                    if 0 <= row - cross.kv_start < 2 * cross.heads.width:
                        ids.add(id(tensor_of(weight)))
                    row += len(tensor)
            for adapter in (each for each in memory.adapters if isinstance(each, LowRank)):
                for index, pair in enumerate(zip(self.groups[adapter.down], self.groups[adapter.up], strict=True)):
                    if 0 <= adapter.first + index * adapter.step - cross.kv_start < 2 * cross.heads.width:
                        ids.update(id(tensor_of(weight)) for weight in pair)
        return ids

    def _add(self, key: Hashable, weights: Sequence[Weight], dtype: torch.dtype) -> Parameter:
        tensors = list(map(tensor_of, weights))
        handle = self._handles[key] = self._new_handle(weights, dtype, any(map(_REQUIRES_GRAD, tensors)))
        self.groups[handle] = weights
        self._tensors.update((id(tensor), tensor) for tensor in tensors)
        return handle

    def _new_handle(self, weights: Sequence[Weight], dtype: torch.dtype, trainable: bool) -> Parameter:
        return Parameter(self._value(weights, dtype), trainable)

    def _value(self, weights: Sequence[Weight], dtype: torch.dtype) -> torch.Tensor:
        return stacked(as_tensors(weights)).to(dtype)

    def _gradients(self) -> Iterable[tuple[Weight, torch.Tensor]]:
        for handle, weights in self.groups.items():
            if handle.gradient is not None:
                sizes = [len(tensor) for tensor in as_tensors(weights)] if len(weights) > 1 else None
                yield from zip(weights, handle.gradient.split(sizes) if sizes else [handle.gradient], strict=True)
            handle.gradient, handle.filled = None, False


class FixedWeights(Weights):
    """Handles at fixed addresses, for graphs.

    A handle's value is the weights' own memory where that will do. Where they lie apart, or autocast asks for another
    type, it is a shadow. Before a pass, `frozen.follow()` and `refresh()` bring the shadows up to date.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        super().__init__(dtype)
        self.frozen = FrozenShadows()
        self._shadows: list[torch.Tensor] = []
        self._originals: list[torch.Tensor] = []
        self._sealed_state: tuple[list[Any], ...] | None = None

    def seal(self) -> None:
        """Ends the description. Describing again then gives an equal one if and only if nothing has changed."""
        self._sealed_state = self._state()

    def is_current(self) -> bool:
        """False once a parameter has moved, or has been frozen or thawed."""
        return self._state() == self._sealed_state

    def refresh(self) -> None:
        """Copies the weights that may change at every step. This can be captured in a graph."""
        if self._shadows:
            foreach_copy(self._shadows, self._originals)

    def _add(self, key: Hashable, weights: Sequence[Weight], dtype: torch.dtype) -> Parameter:
        if self._sealed_state is not None:
            return Parameter(tensor_of(weights[0]))
        for tensor in map(tensor_of, weights):
            if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
                raise ComputedWeightError(
                    f"a weight of shape {tuple(tensor.shape)} needs a gradient but is not a torch.nn.Parameter, "
                    "so the fused step would never train it; make it a Parameter"
                )
        return super()._add(key, weights, dtype)

    def _value(self, weights: Sequence[Weight], dtype: torch.dtype) -> torch.Tensor:
        tensors = [tensor.detach() for tensor in as_tensors(weights)]
        if tensors[0].dtype == dtype and side_by_side(tensors):
            return stacked(tensors)
        if not any(tensor_of(weight).requires_grad for weight in weights) and self.frozen.can_watch(tensors):
            return self.frozen.add(tensors, dtype)
        shadow = stacked(tensors).to(dtype)
        self._shadows += shadow.split([len(tensor) for tensor in tensors])
        self._originals += tensors
        return shadow

    def _state(self) -> tuple[list[Any], ...]:
        tensors = self._tensors.values()
        return (
            list(map(address, tensors)),
            list(map(torch.Tensor.storage_offset, tensors)),
            list(map(_REQUIRES_GRAD, tensors)),
        )


def _identity(weight: Weight) -> Hashable:
    if isinstance(weight, Slice):
        return id(weight.tensor), weight.start, weight.stop
    if weight.requires_grad or isinstance(weight, torch.nn.Parameter):
        return id(weight)
    # A constant is often a fresh view of a buffer.
    return address(weight), weight.storage_offset(), weight.shape, weight.stride()
