"""Times a whole model's update: the graphed step, and Adam. A task for a worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.linear_attention.cells import LengthCell
from lsaccel.bench.linear_attention.measuring import dtype_of, timed
from lsaccel.bench.linear_attention.model import network_for
from lsaccel.bench.linear_attention.op import pytorch_backend
from lsaccel.bench.training.workload import Timing
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.batch.tokens import PackedBatch, Tokens
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.ops.cross_entropy import Smoothing
from lsaccel.optim import FusedAdam


def rehearse(cell: LengthCell) -> None:
    if cell.system == "pytorch":
        pytorch_backend(cell)
    _update(cell._replace(model=cell.model._replace(layers=1)), cell)()
    timing.release_memory()


def measure(cell: LengthCell) -> dict[str, Any]:
    network_for.cache_clear()
    timing.release_memory()
    gauge = timing.Windows(Timing())
    update = _update(cell, cell)
    update()
    if timing.on_gpu():
        torch.cuda.reset_peak_memory_stats()
    row = timed(update, cell.repeats) | {"bytes": gauge.memory()["peak_bytes"]}
    return row | ({"backend": pytorch_backend(cell)} if cell.system == "pytorch" else {})


def _update(cell: LengthCell, full_size: LengthCell) -> Callable[[], None]:
    network = network_for(cell.model, cell.system == "gla", dtype_of(cell))
    is_torch = cell.system == "pytorch"
    network.torch_attention = (cell.sequences, cell.length, pytorch_backend(full_size)) if is_torch else None
    ids, targets = np.random.default_rng(0).integers(cell.model.vocabulary, size=(2, cell.sequences, cell.length))
    real = np.ones_like(ids, dtype=bool)
    batch = PackedBatch(None, Tokens.pack(Packing.packed(real), ids, targets=targets, scored=real))
    smoothing = Smoothing.over_all(0.0, cell.model.vocabulary)
    step = TrainingStep(network, network.describe, smoothing, max_tokens=ids.size)
    optimizer = FusedAdam(network.parameters(), lr=1e-5)

    def update() -> None:
        optimizer.zero_grad()
        (step(batch)[0] / ids.size).backward()
        optimizer.step()

    return update
