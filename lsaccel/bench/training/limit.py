"""The limit of a fairseq cell: its matrix products alone, and one pass of Adam."""

from __future__ import annotations

from typing import Any

import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.training import products
from lsaccel.bench.training.batches import batches_for
from lsaccel.bench.training.workload import DTYPES, Cell, Model


def matrices(model: Model, vocabulary: int) -> list[products.Matrix]:
    return products.matrices(model.width, model.hidden, model.encoder_layers, model.decoder_layers, vocabulary)


def rehearse(cell: Cell) -> None:
    batches_for(cell)
    with timing.capturable():
        square = torch.ones(64, 64, dtype=getattr(torch, DTYPES[cell.precision]), device=timing.device())
        torch.mm(square, square)  # loads cuBLAS


def measure(cell: Cell) -> dict[str, Any]:
    return products.measure_limit(
        matrices(cell.model, cell.vocabulary),
        batches_for(cell).tokens,
        cell.updates_per_pass * cell.world_size,
        cell.model.parameters(cell.vocabulary),
        cell.precision,
        cell.timing,
        cell.world_size,
        cell.fp8,
    )
