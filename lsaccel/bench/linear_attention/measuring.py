"""What the three kinds of cell share: random inputs, a clock and a memory gauge."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.linear_attention.cells import LengthCell
from lsaccel.bench.training.workload import DTYPES


def dtype_of(cell: LengthCell) -> torch.dtype:
    return getattr(torch, DTYPES[cell.precision])


def random(cell: LengthCell, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype_of(cell), device=timing.device())


def timed(work: Callable[[], object], repeats: int) -> dict[str, Any]:
    began = time.monotonic()
    (seconds,) = timing.stage_seconds([work], repeats)
    median = statistics.median(seconds)
    spread = (max(seconds) - min(seconds)) / median
    return {"ms": 1000 * median, "spread": spread, "timed_spans": [(began, time.monotonic())]}


def peak_bytes(work: Callable[[], object]) -> int | None:
    """The most that `work` allocates, beyond what exists before it."""
    if not timing.on_gpu():
        work()
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
