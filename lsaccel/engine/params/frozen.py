"""Shadows of frozen weights, which are cast once and then again only after a write.

A tensor's version misses a write through `.data`, which is how peft merges an adapter. PyTorch's copy-on-write mark
does not: any write removes it, and so does asking for the tensor's `data_ptr`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Sequence

import torch

from lsaccel.engine.torch_private import address, copy_on_write, foreach_copy, is_copy_on_write

# Training, validation and search all read one shadow of a weight.
_SHADOWS = weakref.WeakValueDictionary[Hashable, torch.Tensor]()
_writes_noticed = 0  # whoever notices a write sets the mark again, so the others learn of it from this count


class FrozenShadows:
    def __init__(self) -> None:
        self._shadows: list[torch.Tensor] = []
        self._originals: list[torch.Tensor] = []
        self._writes_followed: int | None = None

    @staticmethod
    def can_watch(tensors: Sequence[torch.Tensor]) -> bool:
        """False for memory that PyTorch did not allocate for the tensor itself, such as a mapped file's."""
        try:
            _mark(tensors)
        except RuntimeError:
            return False
        return True

    def add(self, tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """The shadow of the tensors, stacked. It has their values after the next `follow`."""
        key = dtype, *((each.device, address(each), each.storage_offset(), each.shape) for each in tensors)
        if (shadow := _SHADOWS.get(key)) is None:
            shape = sum(map(len, tensors)), *tensors[0].shape[1:]
            shadow = _SHADOWS[key] = tensors[0].new_empty(shape, dtype=dtype)
        self._shadows += shadow.split([len(tensor) for tensor in tensors])
        self._originals += tensors
        self._writes_followed = None
        return shadow

    def follow(self) -> None:
        if not all(map(is_copy_on_write, self._originals)):
            _note_write()
        if self._originals and self._writes_followed != _writes_noticed:
            foreach_copy(self._shadows, self._originals)
            for tensor in self._originals:  # reading them may have removed the marks
                _try_to_mark(tensor)
            self._writes_followed = _writes_noticed


def _mark(tensors: Sequence[torch.Tensor]) -> None:
    if not all(map(is_copy_on_write, tensors)):
        for tensor in tensors:
            copy_on_write(tensor)
        _note_write()


def _try_to_mark(tensor: torch.Tensor) -> None:
    """`share_memory_` may have moved the tensor to memory that takes no mark. It then counts as written each time."""
    with contextlib.suppress(RuntimeError):
        copy_on_write(tensor)


def _note_write() -> None:
    global _writes_noticed
    _writes_noticed += 1
