"""An update's logging outputs, summed over batches and ranks, on their way to the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from lsaccel.optim.state import upload

Log = dict[str, Any]


def scalar_keys(logs: Sequence[Log]) -> list[str] | None:
    """The keys of `logs`, or None if some value is not a scalar."""
    for log in logs:
        for value in log.values():
            if value.dim() if isinstance(value, torch.Tensor) else not isinstance(value, int | float):
                return None
    return list(dict.fromkeys(key for log in logs for key in log))


def sum_over_batches(logs: Sequence[Log], key: str) -> Any:
    values = [log[key] for log in logs if key in log]
    return sum(values[1:], values[0]) if values else 0


class Sums:
    """Queues one copy of `values` to the host, after summing them over `group` if there is one.

    It never waits: before reading, the caller must wait for some work that was queued later.
    """

    @torch.no_grad()
    def __init__(self, values: list[Any], device: torch.device, group: Any) -> None:
        self._values, self._over_ranks = values, group is not None
        self._tensors = {slot: value for slot, value in enumerate(values) if isinstance(value, torch.Tensor)}
        if self._over_ranks:
            numbers = [0 if slot in self._tensors else value for slot, value in enumerate(values)]
            self.on_device = upload(numbers, torch.float64, device)
            for slot, tensor in self._tensors.items():
                self.on_device[slot] = tensor
            dist.all_reduce(self.on_device, group=group)
        else:
            tensors = list(self._tensors.values())
            if any(tensor.dtype != torch.float32 or tensor.is_cuda != (device.type == "cuda") for tensor in tensors):
                tensors = [tensor.to(device, torch.float64) for tensor in tensors]
            self.on_device = torch.stack(tensors) if tensors else torch.empty(0)
        self._on_host = self.on_device.to("cpu", non_blocking=True)  # PyTorch pins the destination

    def numbers(self) -> list[Any]:
        if self._over_ranks:
            return self._on_host.tolist()
        arrived = dict(zip(self._tensors, self._on_host.tolist(), strict=True))
        return [arrived.get(slot, value) for slot, value in enumerate(self._values)]

    def as_in_stock(self) -> list[Any]:
        """Tensors, though on the host, wherever stock would have tensors."""
        if self._over_ranks:
            return list(self._on_host.clone())
        arrived = zip(self._tensors.items(), self._on_host, strict=True)
        copies = {slot: number.to(tensor.dtype, copy=True) for (slot, tensor), number in arrived}
        return [copies.get(slot, value) for slot, value in enumerate(self._values)]
