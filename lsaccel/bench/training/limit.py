"""The limit: an update's matrix products alone, at the batches' real token counts, and one pass of Adam.

The products are replayed from a graph, on random data. Adam's pass is its bytes at the bandwidth of a large copy.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.training.batches import batches_for
from lsaccel.bench.training.workload import DTYPES, Cell, Model

ADAM_BYTES = 30  # for each parameter: the gradient read twice, three fp32 vectors read and written, the 16-bit copy
SOURCE, TARGET = 0, 1


class Matrix(NamedTuple):
    """A weight matrix, and the side whose tokens pass through it."""

    side: int
    outputs: int
    inputs: int


def matrices(model: Model, vocabulary: int) -> list[Matrix]:
    width, hidden = model.width, model.hidden
    layer = [(3 * width, width), (width, width), (hidden, width), (width, hidden)]
    return [
        *(Matrix(SOURCE, *shape) for shape in layer * model.encoder_layers),
        Matrix(SOURCE, 2 * width * model.decoder_layers, width),  # every cross-attention's keys and values
        *(Matrix(TARGET, *shape) for shape in [*layer, (width, width), (width, width)] * model.decoder_layers),
        Matrix(TARGET, vocabulary, width),
    ]


def rehearse(cell: Cell) -> None:
    batches_for(cell)
    with timing.capturable():
        square = torch.ones(64, 64, dtype=getattr(torch, DTYPES[cell.precision]), device=timing.device())
        torch.mm(square, square)  # loads cuBLAS


def measure(cell: Cell) -> dict[str, Any]:
    with timing.capturable():
        row = _multiply(cell)
    timing.release_memory()
    return row


def _multiply(cell: Cell) -> dict[str, Any]:
    batches, bandwidth = batches_for(cell), timing.copy_bandwidth()
    windows = timing.Windows(cell.timing)
    shapes = matrices(cell.model, cell.vocabulary)
    dtype, rows = getattr(torch, DTYPES[cell.precision]), max(map(max, batches.tokens))

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=timing.device())

    weights = [(random(outputs, inputs), random(outputs, inputs)) for _, outputs, inputs in shapes]
    widths = {width for matrix in shapes for width in matrix[1:]}
    given, made = ({width: random(rows, width) for width in widths} for _ in range(2))

    def products(counts: list[tuple[int, int]]) -> None:
        for tokens in counts:
            x, y = (
                [{width: buffer[:count] for width, buffer in buffers.items()} for count in tokens]
                for buffers in (given, made)
            )
            for (side, outputs, inputs), (weight, _) in zip(shapes, weights, strict=True):
                torch.mm(x[side][inputs], weight.t(), out=y[side][outputs])
            for (side, outputs, inputs), (weight, gradient) in zip(shapes[::-1], weights[::-1], strict=True):
                torch.mm(x[side][outputs], weight, out=y[side][inputs])
                torch.mm(x[side][outputs].t(), x[side][inputs], out=gradient)

    products(batches.tokens[:1])
    (one_pass,) = timing.recorded(lambda: products(batches.tokens))
    timing.run_passes(one_pass, windows)
    parameters = cell.model.parameters(cell.vocabulary)
    adam_seconds = ADAM_BYTES * parameters / bandwidth
    # One card does the updates of all, in turn, and they are credited as if they had run side by side.
    updates = cell.updates_per_pass * cell.world_size
    row = windows.summary(batches.words * cell.world_size, updates, updates * adam_seconds)
    products_ms = row["ms_per_update"] - 1000 * adam_seconds
    operations = sum(
        6 * tokens[side] * outputs * inputs for tokens in batches.tokens for side, outputs, inputs in shapes
    )
    return row | {
        "parameters": parameters,
        "products_ms": products_ms,
        "adam_ms": 1000 * adam_seconds,
        "teraflops": operations / updates / products_ms / 1e9,
        "bandwidth": bandwidth,
    }
