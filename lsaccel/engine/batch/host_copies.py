"""Lets the host read token ids and masks that are on the device, without waiting for the work that is queued there."""

from __future__ import annotations

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.torch_private import address, copy_on_write, is_copy_on_write

_COPIES = WeakIdKeyDictionary()  # for each tensor, its values and where they lay


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Moves a host tensor without waiting for the device. If it holds integers, `on_host` need not wait either."""
    sent = to_device(tensor, device)
    holds_integers = tensor.layout == torch.strided and not (tensor.is_floating_point() or tensor.is_complex())
    return remember(sent, tensor.numpy()) if sent is not tensor and holds_integers else sent


def remember(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """Notes the values of a tensor that has just been made, and returns it."""
    if tensor.numel():
        # The mark that this leaves goes with the first write. A tensor's version would miss one through `.data`.
        copy_on_write(tensor)
        _COPIES[tensor] = values.copy(), _place_of(tensor)
    return tensor


def on_host(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's present values."""
    values, place = _COPIES.get(tensor, (None, None))
    if values is not None and is_copy_on_write(tensor) and place == _place_of(tensor):
        return values.copy()
    return tensor.detach().cpu().numpy()


def _place_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
