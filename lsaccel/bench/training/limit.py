"""The limit of a fairseq cell: its matrix products alone, and one pass of Adam."""

from __future__ import annotations

from typing import Any

from lsaccel.bench.training import products
from lsaccel.bench.training.batches import batches_for
from lsaccel.bench.training.workload import Cell, Model


def matrices(model: Model, vocabulary: int) -> list[products.Matrix]:
    return products.matrices(model.width, model.hidden, model.encoder_layers, model.decoder_layers, vocabulary)


def measure(cell: Cell) -> dict[str, Any]:
    work = (matrices(cell.model, cell.vocabulary), batches_for(cell).tokens, cell.updates_per_pass)
    return products.measure_limit(*work, cell.model.parameters(cell.vocabulary), cell.precision, cell.timing, cell.fp8)
