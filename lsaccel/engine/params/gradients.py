"""Where the backward pass writes the gradients of fixed handles, and how they get from there to the flat buffers."""

from __future__ import annotations

import collections
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from lsaccel.engine.params.binding import FixedWeights
from lsaccel.engine.params.flat import ALIGNMENT, FlatParameters, flat_of
from lsaccel.engine.params.weights import Weight, as_tensors, tensor_of
from lsaccel.engine.torch_private import gradient_hooks
from lsaccel.ops.contract import Parameter


class _Piece(NamedTuple):
    """One weight's part of a buffer."""

    weight: Weight
    start: int
    shape: torch.Size


class _Buffer(NamedTuple):
    written: torch.Tensor
    dtype: torch.dtype  # of the parameters, which under autocast is not that of `written`
    pieces: list[_Piece]


class _Run(NamedTuple):
    """Neighbouring pieces that are neighbours in a flat buffer too, so that one copy moves them all."""

    flat: FlatParameters
    start: int
    target: torch.Tensor
    written: torch.Tensor


class Gradients:
    """Gives each trainable handle its `gradient`.

    With `share`, that is the weights' part of the flat buffers if it has the right type and shape (`are_flat`).
    Otherwise the handles get buffers of their own, in the flat buffers' order.
    """

    def __init__(self, weights: FixedWeights, share: bool) -> None:
        self.weights = weights
        groups = {handle: group for handle, group in weights.groups.items() if handle.trainable}
        trained = [weight for group in groups.values() for weight in group if tensor_of(weight).requires_grad]
        self.parameters = list({id(tensor): tensor for tensor in map(tensor_of, trained)}.values())
        self._flat_of = {id(parameter): flat_of(parameter) for parameter in self.parameters}
        # A weight that is bound twice, or in slices, needs autograd to put its gradient together.
        self.reach_flat = len(trained) == len(self.parameters) and all(map(self._flat_of.get, map(id, trained)))
        self._members: dict[FlatParameters, list[int]] = collections.defaultdict(list)
        for parameter in self.parameters if self.reach_flat else ():
            self._members[self._flat(parameter)].append(self._flat(parameter).index(parameter))
        self._hooks = [hooks for parameter in self.parameters for hooks in gradient_hooks(parameter)] * self.reach_flat
        self.are_flat = share and self.reach_flat and all(self._fits_flat(*each) for each in groups.items())
        self._buffers = self._share(groups) if self.are_flat else self._allocate(groups)
        self._runs = list(self._find_runs()) if self.reach_flat else []

    # Through autograd

    def stand_ins(self) -> list[torch.Tensor]:
        """A tensor of the size and type of each of `copies()`, which takes no memory."""
        return [written.new_zeros((), dtype=dtype).expand(len(written)) for written, dtype, _ in self._buffers]

    def copies(self) -> list[torch.Tensor]:
        """Autograd keeps what it is handed, and the next pass overwrites the buffers."""
        return [written.to(dtype, copy=True) for written, dtype, _ in self._buffers]

    def split(self, copies: Sequence[torch.Tensor], used: Collection[int] | None = None) -> list[torch.Tensor | None]:
        """A gradient for each of `parameters` whose id is `used`."""
        pieces = (
            (weight, copy[start : start + shape.numel()].view(shape))
            for copy, buffer in zip(copies, self._buffers, strict=True)
            for weight, start, shape in buffer.pieces
        )
        found = dict(zip(map(id, self.weights.tensors()), self.weights.by_tensor(pieces, used), strict=True))
        return [found[id(parameter)] for parameter in self.parameters]

    # In place

    def are_watched(self) -> bool:
        """Whether a hook on a parameter expects to see its gradient arrive."""
        return any(self._hooks)

    def are_borrowed(self) -> bool:
        """Whether someone has kept an earlier gradient, which writing in place would change."""
        return any(flat.has_lent(indices) for flat, indices in self._members.items())

    def are_held(self) -> bool:
        """Whether an earlier backward pass has left a gradient that the next one must add to."""
        return any(flat.holds(indices) for flat, indices in self._members.items())

    def gather(self) -> None:
        """Brings earlier gradients into the flat buffers, with zeros for those that are missing."""
        for flat, indices in self._members.items():
            flat.gather_gradients(indices)

    def in_flat(self) -> list[torch.Tensor]:
        """The parameters' parts of the flat buffers."""
        return [run.target for run in self._runs]

    def deliver(self, add: bool, start: int = 0, end: int = sys.maxsize) -> None:
        """Brings over what lies between two offsets of the model's first flat buffer. Other buffers come last."""
        for run in () if self.are_flat else self._runs:
            offset = run.start if run.flat.comes_first else sys.maxsize - len(run.target)
            first, last = max(start - offset, 0), min(end - offset, len(run.target))
            if first < last:
                target, written = run.target[first:last], run.written[first:last]
                target.add_(written) if add else target.copy_(written)

    def attach(self, used: Collection[int] | None) -> None:
        for flat, indices in self._members.items():
            flat.attach(indices if used is None else [each for each in indices if id(flat.parameters[each]) in used])

    # Laying the buffers out

    def _flat(self, weight: Weight) -> FlatParameters:
        flat = self._flat_of[id(weight)]
        assert flat is not None
        return flat

    def _fits_flat(self, handle: Parameter, group: Sequence[Weight]) -> bool:
        flat = self._flat_of.get(id(group[0]))
        alike = flat is not None and all(self._flat_of.get(id(weight)) is flat for weight in group)
        return alike and self._flat(group[0]).can_join(as_tensors(group), handle.value.dtype)

    def _share(self, groups: dict[Parameter, Sequence[Weight]]) -> list[_Buffer]:
        buffers = {flat: _Buffer(flat.gradients, flat.gradients.dtype, []) for flat in self._members}
        for handle, group in groups.items():
            flat, tensors = self._flat(group[0]), as_tensors(group)
            handle.gradient = flat.joined(flat.gradients, tensors)
            buffers[flat].pieces.extend(_Piece(tensor, flat.offset(tensor), tensor.shape) for tensor in tensors)
        return list(buffers.values())

    def _allocate(self, groups: dict[Parameter, Sequence[Weight]]) -> list[_Buffer]:
        kinds: dict[tuple[torch.dtype, torch.dtype], list[Parameter]] = collections.defaultdict(list)
        firsts = {handle: next(w for w in group if tensor_of(w).requires_grad) for handle, group in groups.items()}
        offsets = {handle: self._flat(w).offset(tensor_of(w)) if self.reach_flat else 0 for handle, w in firsts.items()}
        for handle in sorted(groups, key=offsets.__getitem__):
            kinds[handle.value.dtype, tensor_of(firsts[handle]).dtype].append(handle)
        buffers = []
        for (_, dtype), handles in kinds.items():
            sizes = [handle.value.numel() + -handle.value.numel() % ALIGNMENT for handle in handles]
            buffers.append(buffer := _Buffer(handles[0].value.new_zeros(sum(sizes)), dtype, []))
            for handle, room in zip(handles, buffer.written.split(sizes), strict=True):
                handle.gradient, start = room[: handle.value.numel()].view(handle.value.shape), room.storage_offset()
                for weight, tensor in zip(groups[handle], as_tensors(groups[handle]), strict=True):
                    if tensor_of(weight).requires_grad:
                        buffer.pieces.append(_Piece(weight, int(start), tensor.shape))
                    start += tensor.numel()
        return buffers

    def _find_runs(self) -> Iterator[_Run]:
        for written, _, pieces in self._buffers:
            spans: list[tuple[FlatParameters, int, int, int]] = []  # the start and end in the flat buffer, and a shift
            following = None
            for weight, start, shape in sorted(pieces, key=lambda piece: piece.start):
                flat, parameter = self._flat(weight), tensor_of(weight)
                offset, index = flat.offset(parameter), flat.index(parameter)
                first = spans.pop()[1] if following == (flat, index, start - offset) else offset
                spans.append((flat, first, offset + shape.numel(), start - offset))
                following = flat, index + 1, start - offset
            for flat, first, end, shift in spans:
                yield _Run(flat, first, flat.gradients[first:end], written[first + shift : end + shift])
