"""What an update logs: its logging outputs, summed over ranks on their way to the host, and the free memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.graphs.capture import capturer_for

Log = dict[str, Any]


def scalar_keys(logs: Sequence[Log]) -> list[str] | None:
    """The keys of `logs`, or None if some value is not a scalar."""
    for log in logs:
        for value in log.values():
            if value.dim() if isinstance(value, torch.Tensor) else not isinstance(value, int | float):
                return None
    return list(dict.fromkeys(key for log in logs for key in log))


class Totals:
    """An update's sample size and logs. They are on their way to the host, and nothing here waits for them.

    With `group` they are summed over its ranks. Before `receive`, the caller must wait for work that was queued later.
    """

    @torch.no_grad()
    def __init__(self, logs: list[Log], size: Any, seconds: float | None, device: torch.device, group: Any) -> None:
        self._logs, self._has_seconds, self._over_ranks = logs, seconds is not None, group is not None
        self._sent_logs = scalar_keys(logs) is not None
        in_logs = [value for log in logs for value in log.values()] if self._sent_logs else []
        self._values = [size, seconds or 0.0, *in_logs]
        self._tensors = {slot: value for slot, value in enumerate(self._values) if isinstance(value, torch.Tensor)}
        if self._over_ranks:
            numbers = [0 if slot in self._tensors else value for slot, value in enumerate(self._values)]
            self._on_device = to_device(np.array(numbers, dtype=np.float64), device)
            for slot, tensor in self._tensors.items():
                self._on_device[slot] = tensor
            dist.all_reduce(self._on_device, group=group)
        else:
            tensors = [tensor.reshape(()) for tensor in self._tensors.values()]
            if any(tensor.dtype != torch.float32 or tensor.is_cuda != (device.type == "cuda") for tensor in tensors):
                tensors = [tensor.to(device, torch.float64) for tensor in tensors]
            self._on_device = torch.stack(tensors) if tensors else torch.empty(0)
        self._on_host = self._on_device.to("cpu", non_blocking=True)  # PyTorch pins the destination

    def divisor(self, on_device: bool) -> float | torch.Tensor:
        """The sample size, or 1 for 0. Without `on_device` this may wait."""
        if not self._over_ranks and 0 not in self._tensors:
            return float(self._values[0]) or 1.0
        size = self._on_device[0]
        return size.masked_fill(size == 0, 1) if on_device and size.is_cuda else float(size) or 1.0

    def receive(self, as_numbers: bool) -> tuple[list[Log], float, float | None]:
        """The logs, the sample size and the ranks' training time. Unless `as_numbers`, tensors stay tensors."""
        if self._over_ranks:
            size, seconds, *values = self._on_host.tolist()
        else:
            arrived = dict(zip(self._tensors, self._on_host.tolist(), strict=True))
            size, seconds, *values = (arrived.get(slot, value) for slot, value in enumerate(self._values))
        if not as_numbers or not size:  # dividing a tensor by 0 does not raise
            values = self._as_tensors()[2:]
        remaining = iter(values)
        logs = [{key: next(remaining) for key in log} for log in self._logs] if self._sent_logs else self._logs
        return logs, float(size), seconds if self._has_seconds else None

    def _as_tensors(self) -> list[Any]:
        """Tensors, though on the host, wherever stock would have tensors."""
        if self._over_ranks:
            return list(self._on_host.clone())
        arrived = zip(self._tensors.items(), self._on_host, strict=True)
        copies = {slot: number.to(tensor.dtype, copy=True) for (slot, tensor), number in arrived}
        return [copies.get(slot, value) for slot, value in enumerate(self._values)]


class LogExchange:
    """Turns one rank's logs into `Totals` for all ranks of `group`, which is None for a single rank."""

    def __init__(self, device: torch.device, group: Any) -> None:
        self._device, self._group = device, group
        self._keys: list[str] | None = None
        self._keys_agreed = False

    def send(self, trainer: Any, logs: list[Log], size: Any, ignore: bool) -> Totals:
        """`ignore` leaves out the logs of a rank that had only dummy batches."""
        if self._group is None:
            return Totals(logs, size, None, self._device, None)
        seconds = trainer._local_cumulative_training_time()
        keys = self._summable_keys(logs) if trainer.logs_add_up() else None
        if keys is None:
            logs, (size, seconds) = trainer._all_gather_list_sync(logs, size, seconds, ignore=ignore)
            return Totals(logs, size, seconds, self._device, None)
        log = {key: 0 if ignore else sum(each[key] for each in logs if key in each) for key in keys}
        return Totals([log] if keys else [], size, seconds, self._device, self._group)

    def _summable_keys(self, logs: list[Log]) -> list[str] | None:
        if logs:  # a rank that ran out of memory has none, and must still send as many numbers as the others
            self._keys = scalar_keys(logs)
        if not self._keys_agreed:
            offers: list[Any] = [None] * dist.get_world_size(self._group)
            dist.all_gather_object(offers, (bool(logs), self._keys), self._group)
            offered = [keys for has_logs, keys in offers if has_logs]
            self._keys, self._keys_agreed = offered[0] if offered else [], bool(offered)
        return self._keys


class FreeMemory:
    """Stock's `gb_free`, less what the graphs' pools hold."""

    def __init__(self, device: torch.device, environment: Any) -> None:
        self._device = device
        self._total = self.gibibytes = environment.total_memory_in_GB
        self._capture_seconds = 0.0

    def measure(self) -> None:
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        torch.cuda.reset_peak_memory_stats()
        used = allocated["peak"]
        if (capturer := capturer_for(self._device)) is not None:
            captured = capturer.seconds != self._capture_seconds  # then the peak includes the pools
            self._capture_seconds = capturer.seconds
            used = max(used, allocated["current" if captured else "peak"] + capturer.idle_bytes())
        self.gibibytes = self._total - used / 2**30
