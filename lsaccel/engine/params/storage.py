"""Tensors that lie side by side in one buffer, yet each have a storage of their own.

safetensors and Accelerate take views of one storage for tied weights and keep only one of them, and `torch.save`
writes a view's whole storage. A slice of a storage is the same memory under a storage of its own size.
"""

from __future__ import annotations

from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from lsaccel.engine.torch_private import address

_BUFFER = "_lsaccel_buffer"  # on a sliced storage: the storage that it was cut from


def with_own_storage(view: torch.Tensor) -> torch.Tensor:
    """The memory of a dense view, as a tensor whose storage holds nothing else."""
    whole, start = view.untyped_storage(), view.storage_offset() * view.element_size()
    piece = whole[start : start + view.nbytes]  # type: ignore[misc]
    setattr(piece, _BUFFER, getattr(whole, _BUFFER, whole))
    return view.new_empty(0).set_(piece, 0, view.shape, view.stride())


def locate(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, int]:
    """The storage of the whole buffer that `tensor` lies in, and its offset there in elements."""
    piece = tensor.untyped_storage()
    whole = getattr(piece, _BUFFER, piece)
    distance = piece.data_ptr() - whole.data_ptr()
    if not 0 <= distance <= whole.nbytes() - piece.nbytes():  # `share_memory_` has moved the piece
        whole, distance = piece, 0
    return whole, distance // tensor.element_size() + int(tensor.storage_offset())


def side_by_side(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the tensors follow one another in one buffer, so that `stacked` copies nothing."""
    if len(tensors) == 1:
        return True
    starts = [address(tensor) + int(tensor.storage_offset()) * tensor.element_size() for tensor in tensors]
    ends = [start + tensor.nbytes for start, tensor in zip(starts, tensors, strict=True)]
    if starts[1:] != ends[:-1] or not all(tensor.is_contiguous() for tensor in tensors):
        return False
    whole, _ = locate(tensors[0])
    return ends[-1] <= whole.data_ptr() + whole.nbytes()


def stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The detached tensors, joined along dimension 0: a view where they already lie side by side."""
    first = tensors[0].detach()
    if len(tensors) == 1:
        return first
    if not side_by_side(tensors):
        return torch.cat([tensor.detach() for tensor in tensors])
    return first.new_empty(0).set_(*locate(first), (sum(map(len, tensors)), *first.shape[1:]), first.stride())


def _reduce_for_another_process(tensor: torch.Tensor) -> Any:
    """CUDA shares only whole allocations, so a tensor on a sliced storage travels as a view of its buffer."""
    if tensor.is_cuda and tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), _BUFFER):
        view = tensor.detach().new_empty(0).set_(*locate(tensor), tensor.shape, tensor.stride())
        is_parameter, trains = isinstance(tensor, torch.nn.Parameter), tensor.requires_grad
        tensor = torch.nn.Parameter(view, trains) if is_parameter else view.requires_grad_(trains)
    return reduce_tensor(tensor)


ForkingPickler.register(torch.Tensor, _reduce_for_another_process)
ForkingPickler.register(torch.nn.Parameter, _reduce_for_another_process)
