"""Keeps the modules' graphs to a share of the GPU's memory.

Graphs hold more than an eager pass, and hold it all the time, so they could make a loop that fits run out of memory.
A batch that needs much of the card keeps it busy without them.
"""

from __future__ import annotations

import collections
import functools
import logging
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from lsaccel.engine.graphs.capture import capturer_for
from lsaccel.engine.params.weights import compute_dtype

logger = logging.getLogger("lsaccel")

_SHARE = 0.25  # of the memory that no tensor uses
_OVERHEAD = 1.5  # room for larger batches, buffers and scratch memory, over the saved activations

_Kind = tuple[torch.device, torch.dtype, bool]  # each has graphs of its own; the flag is for gradients


class Budget:
    """One module's part of the share."""

    def __init__(self) -> None:
        self.granted = collections.Counter[_Kind]()  # estimated bytes
        self._most_rows = collections.Counter[_Kind]()
        self._refused_rows: dict[_Kind, int] = {}

    def allows(self, layers: Sequence[Any], rows: torch.Tensor) -> bool:
        """Whether `layers` may have graphs for these `[rows, width]` features."""
        device, count = rows.device, len(rows)
        kind = device, compute_dtype(rows), torch.is_grad_enabled()
        if count <= self._most_rows[kind] or (capturer := capturer_for(device)) is None:
            return True
        if count >= self._refused_rows.get(kind, count + 1):
            return False
        columns = [12 * layer.linear1.in_features + 2 * layer.linear1.out_features for layer in layers]
        needed = int(_OVERHEAD * count * (sum(columns) if kind[2] else max(columns)) * kind[1].itemsize)
        _BUDGETS.add(self)
        held = sum(size for each in list(_BUDGETS) for key, size in list(each.granted.items()) if key[0] == device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) if rows.is_cuda else 0
        if held - self.granted[kind] + needed > _SHARE * (capturer.free_bytes() + cached):
            self._refused_rows[kind] = count
            _warn_once()
            return False
        self._most_rows[kind], self.granted[kind] = count, needed
        return True


_BUDGETS = weakref.WeakSet[Budget]()


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "Large batches run without CUDA graphs, which would take over a quarter of the GPU's free memory. "
        "That is slower only if the GPU waits for Python."
    )
