"""Tensors that lie side by side in one buffer, yet each have a storage of their own.

safetensors and Accelerate take views of one storage for tied weights and keep only one of them, and `torch.save`
writes a view's whole storage. A slice of a storage is the same memory under a storage of its own size.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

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


def stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The detached tensors, joined along dimension 0: a view where they already lie side by side."""
    first = tensors[0].detach()
    if len(tensors) == 1:
        return first
    end = first.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != end or not tensor.is_contiguous():
            break
        end += tensor.nbytes
    else:
        whole, offset = locate(first)
        if end <= whole.data_ptr() + whole.nbytes():
            return first.new_empty(0).set_(whole, offset, (sum(map(len, tensors)), *first.shape[1:]), first.stride())
    return torch.cat([tensor.detach() for tensor in tensors])
