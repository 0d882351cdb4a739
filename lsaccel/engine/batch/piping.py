"""Sends token ids from a data loader's worker through its pipe, which is quicker than shared memory."""

from __future__ import annotations

import torch

_MOST_PIPED_BYTES = 1 << 18


def piped(value: object) -> object:
    """Wraps a tensor, or those in a dictionary, for pickling. Call it only in a worker."""
    if type(value) is dict:
        return {key: piped(each) for key, each in value.items()}
    if type(value) is torch.Tensor and value.dtype is torch.int64 and value.nbytes <= _MOST_PIPED_BYTES:
        return _ByValue(value)
    return value


class _ByValue:
    """Arrives from a loader process as a tensor. A tensor itself would cost a shared-memory file and a connection."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[object, ...]:
        return torch.from_numpy, (self._array,)
