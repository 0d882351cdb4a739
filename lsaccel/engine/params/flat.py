"""Trained parameters and their gradients, side by side in two flat buffers. Frozen ones stay outside."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from lsaccel.engine.params.storage import locate, side_by_side, with_own_storage
from lsaccel.engine.torch_private import foreach_copy, foreach_zero, storage_handle, storage_users

ALIGNMENT = 128  # elements; keeps every group on the boundary that cuBLAS likes best
_ATTRIBUTE = "_lsaccel_flat"
_GRAD = operator.attrgetter("grad")

Group = Sequence[torch.Tensor]

# What `flatten` has built, by buffer. An optimizer sees only parameters, and finds their gradients' buffer here.
_FLAT_MODELS: weakref.WeakValueDictionary[Hashable, FlatParameters] = weakref.WeakValueDictionary()


class FlatParameters:
    """Parameters that lie in one buffer, `values`, and a buffer of the same layout for their `gradients`.

    `p.grad is None` means that p's part of `gradients` holds nothing, whatever bytes are there.
    """

    comes_first = True  # among a model's buffers. Ranks may reduce the first one while the backward pass still runs

    @torch.inference_mode(False)
    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.parameters = list(parameters)
        self._offsets = {id(parameter): locate(parameter)[1] for parameter in self.parameters}
        self._addresses = [parameter.data_ptr() for parameter in self.parameters]
        first = self.parameters[0].detach()
        self.values = first.new_empty(0).set_(locate(first)[0])
        self.gradients = torch.zeros_like(self.values)
        self.gradient_views = [with_own_storage(self.view(self.gradients, p)) for p in self.parameters]
        self._pairs = list(zip(self.parameters, self.gradient_views, strict=True))
        self._indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self._storages = list(map(storage_handle, self.gradient_views))
        self._own_references = self._references()

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._offsets

    def offset(self, parameter: torch.Tensor) -> int:
        return self._offsets[id(parameter)]

    def index(self, parameter: torch.Tensor) -> int:
        return self._indices[id(parameter)]

    def view(self, buffer: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """The part of `buffer`, any tensor laid out like `values`, that belongs to `parameter`."""
        return buffer.as_strided(parameter.shape, parameter.stride(), buffer.storage_offset() + self.offset(parameter))

    def can_join(self, group: Group, dtype: torch.dtype) -> bool:
        """Whether `joined` can view these parameters as one matrix of this type."""
        ends = itertools.accumulate((parameter.numel() for parameter in group), initial=self.offset(group[0]))
        follow = all(self.offset(each) == end and each.is_contiguous() for each, end in zip(group, ends, strict=False))
        return follow and dtype == self.values.dtype

    def joined(self, buffer: torch.Tensor, group: Group) -> torch.Tensor:
        """A group's part of `buffer`, stacked along the first dimension."""
        if not self.can_join(group, buffer.dtype):
            raise ValueError("these parameters were not flattened as one group")
        start = self.offset(group[0])
        return buffer[start : start + sum(map(torch.Tensor.numel, group))].view(-1, *group[0].shape[1:])

    def holds(self, indices: Sequence[int]) -> bool:
        """Whether any of these parameters has a gradient."""
        gradients = map(_GRAD, map(self.parameters.__getitem__, indices))
        return any(map(operator.is_not, gradients, itertools.repeat(None)))

    def attach(self, indices: Iterable[int]) -> None:
        """Makes their views of `gradients` these parameters' `.grad`."""
        for parameter, view in map(self._pairs.__getitem__, indices):
            parameter.grad = view

    def has_lent(self, indices: Sequence[int]) -> bool:
        """Whether someone still holds a `.grad` that has since been set to None, as in gradient surgery."""
        now, own = self._references(), self._own_references
        return now != own and any(now[index] != own[index] and self.parameters[index].grad is None for index in indices)

    def _references(self) -> list[tuple[int, int]]:
        """Python's references to each gradient's view, and the tensors on its storage."""
        return list(zip(map(sys.getrefcount, self.gradient_views), map(storage_users, self._storages), strict=True))

    def intact(self) -> bool:
        """False once `.to()`, `.half()` or an assignment to `.data` has moved a parameter out."""
        return list(map(torch.Tensor.data_ptr, self.parameters)) == self._addresses

    def gather_gradients(
        self, indices: Sequence[int] | None = None, *, zero_missing: bool = True, replace_grad: bool = True
    ) -> list[torch.Tensor]:
        """Copies into `gradients` what autograd left elsewhere, and returns the parameters that have no gradient.

        `indices` picks among `parameters`, and the others' parts are not touched. With `replace_grad`, each
        `.grad` then is its view of `gradients`. A missing one stays None, and `zero_missing` zeroes its part.
        """
        missing, stale, targets, sources = [], [], [], []
        for parameter, view in self._pairs if indices is None else map(self._pairs.__getitem__, indices):
            gradient = parameter.grad
            if gradient is view:
                continue
            if gradient is None:
                missing.append(parameter)
                stale.append(view)
                continue
            targets.append(view)
            sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
            if replace_grad:
                parameter.grad = view
        if stale and zero_missing:
            foreach_zero([self.gradients] if len(stale) == len(self._pairs) else stale)
        if targets:
            with torch.no_grad():
                foreach_copy(targets, sources)
        return missing


class Transient:
    """Holds device state on a module. A deep copy or a pickle of the module gets an empty holder."""

    def __init__(self) -> None:
        self.value: Any = None

    def __reduce__(self) -> tuple[type[Transient], tuple[()]]:
        return Transient, ()


def flatten_by_type(model: torch.nn.Module, recount: bool = False) -> list[FlatParameters]:
    """Flat buffers for each type of the model's trained parameters, built at first use and again after a move.

    A model that defines `parameter_groups()` sets the order and the grouping; parameters that it leaves out come last.
    The members of a group lie side by side, so `joined` can view them as one matrix. The gaps between groups are zero.
    `recount` also looks for parameters that are new to the model or have thawed, which takes a walk through it.
    """
    holder = model.__dict__.setdefault(_ATTRIBUTE, Transient())
    flats = holder.value
    usable = flats is not None and all(flat.intact() for flat in flats)
    if usable and recount:
        usable = all(any(each in flat for flat in flats) for each in model.parameters() if each.requires_grad)
    if not usable:
        groups = model.parameter_groups() if hasattr(model, "parameter_groups") else []  # type: ignore[operator]
        by_type = defaultdict(list)
        for group in [*groups, *([each] for each in model.parameters())]:
            for kind, members in itertools.groupby((each for each in group if each.requires_grad), _kind_of):
                by_type[kind].append(list(members))
        holder.value = [FlatParameters(_move_together(alike)) for alike in by_type.values()]
        for flat in holder.value:
            flat.comes_first = flat is holder.value[0]
            _FLAT_MODELS[_buffer_key(flat.values)] = flat
        for group in filter(_is_worth_joining, groups):
            _move_together([group])
    return holder.value


def flatten(model: torch.nn.Module, recount: bool = False) -> FlatParameters:
    """`flatten_by_type`, for a model whose trained parameters are of one type."""
    flats = flatten_by_type(model, recount)
    if len(flats) != 1:
        kinds = [_kind_of(flat.values) for flat in flats]
        raise ValueError(f"flat buffers need parameters of one dtype on one device, but got {kinds or 'none'}")
    return flats[0]


def flat_of(parameter: torch.Tensor) -> FlatParameters | None:
    """The flat buffers of a model that this parameter lies in."""
    flat = _FLAT_MODELS.get(_buffer_key(parameter))
    return flat if flat is not None and parameter in flat and flat.offset(parameter) == locate(parameter)[1] else None


def weights_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """The values of all the model's parameters, in few tensors."""
    flats = flatten_by_type(model, recount=True)
    outside = [each.detach() for each in model.parameters() if not any(each in flat for flat in flats)]
    return [*(flat.values for flat in flats), *outside]


def _is_worth_joining(group: Group) -> bool:
    """Frozen 16-bit weights of one product need no shadow once they lie side by side. In fp32 autocast needs one."""
    frozen = not any(each.requires_grad for each in group) and len(set(map(_kind_of, group))) == 1
    return frozen and group[0].dtype in (torch.float16, torch.bfloat16) and not side_by_side(group)


def _kind_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def move_loose_parameters(parameters: Iterable[torch.Tensor]) -> None:
    """Moves parameters that own their memory into one buffer for each type and device.

    Those that already lie in a larger buffer stay: a fused model or cuDNN relies on where they are.
    """
    loose = defaultdict(list)
    for parameter in parameters:
        if not parameter.permute(sorted(range(parameter.dim()), key=parameter.stride, reverse=True)).is_contiguous():
            raise ValueError(f"flat buffers need dense parameters, but one has strides {parameter.stride()}")
        if locate(parameter)[0].nbytes() == parameter.nbytes and _buffer_key(parameter) not in _FLAT_MODELS:
            loose[_kind_of(parameter)].append(parameter)
    for members in loose.values():
        _refuse_overlap(members)
        if len(members) > 1 or members[0].data_ptr() % 16:
            _move_together([[parameter] for parameter in members], keep_strides=True)


def flatten_parameters(parameters: Sequence[torch.Tensor]) -> list[FlatParameters]:
    """Flat buffers that between them hold any list of parameters. Those of a flattened model are its own."""
    move_loose_parameters(parameters)
    by_buffer = defaultdict(list)
    for parameter in parameters:
        by_buffer[_buffer_key(parameter)].append(parameter)
    found = []
    for key, members in by_buffer.items():
        _refuse_overlap(members)
        flat = _FLAT_MODELS.get(key)
        usable = flat is not None and flat.intact() and all(parameter in flat for parameter in members)
        found.append(flat if flat is not None and usable else FlatParameters(members))
    return found


@torch.inference_mode(False)
def _move_together(groups: Sequence[Group], keep_strides: bool = False) -> list[torch.Tensor]:
    """Moves the parameters into a new buffer, and returns each of them once, in its order."""
    places: dict[torch.Tensor, int] = {}
    size = 0
    for group in groups:
        for parameter in group:
            if parameter not in places:
                places[parameter] = size
                size += parameter.numel()
        size += -size % ALIGNMENT
    buffer = next(iter(places)).detach().new_zeros(size)
    for parameter, start in places.items():
        part = buffer[start : start + parameter.numel()]
        part = part.as_strided(parameter.shape, parameter.stride()) if keep_strides else part.view(parameter.shape)
        parameter.data = with_own_storage(part.copy_(parameter.detach()))
    return list(places)


def _buffer_key(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.dtype, locate(tensor)[0].data_ptr()


def _refuse_overlap(parameters: Sequence[torch.Tensor]) -> None:
    ranges = sorted((p.data_ptr(), p.data_ptr() + p.nbytes) for p in parameters if p.numel())
    if any(end > start for (_, end), (start, _) in itertools.pairwise(ranges)):
        raise ValueError("two parameters share their memory; tie weights by using one Parameter in both places")
