"""An update's matrix products alone, at the batches' real token counts, and one pass of Adam.

The products are replayed from a graph, on random data. Adam's pass is its bytes at the bandwidth of a large copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.training.workload import DTYPES, Timing

ADAM_BYTES = 30  # for each parameter: the gradient read twice, three fp32 vectors read and written, the 16-bit copy
SOURCE, TARGET = 0, 1

Tokens = Sequence[tuple[int, int]]  # each batch's source and target tokens


class Matrix(NamedTuple):
    """A weight matrix, and the side whose tokens pass through it."""

    side: int
    outputs: int
    inputs: int


def matrices(
    width: int, hidden: int, encoder_layers: int, decoder_layers: int, vocabulary: int, gated: bool = False
) -> list[Matrix]:
    layer = [(3 * width, width), (width, width), ((1 + gated) * hidden, width), (width, hidden)]
    return [
        *(Matrix(SOURCE, *shape) for shape in layer * encoder_layers),
        Matrix(SOURCE, 2 * width * decoder_layers, width),  # every cross-attention's keys and values
        *(Matrix(TARGET, *shape) for shape in [*layer, (width, width), (width, width)] * decoder_layers),
        Matrix(TARGET, vocabulary, width),
    ]


def measure_limit(
    shapes: Sequence[Matrix],
    batches: Tokens,
    updates: int,
    parameters: int,
    precision: str,
    repeats: Timing,
    ranks: int = 1,
) -> dict[str, Any]:
    """For `batches` that make `updates` in all. One card does those of all `ranks`, credited as if side by side."""
    with timing.capturable():
        bandwidth, windows = timing.copy_bandwidth(), timing.Windows(repeats)
        _multiply(shapes, batches, getattr(torch, DTYPES[precision]), windows)
    timing.release_memory()
    adam_seconds = ADAM_BYTES * parameters / bandwidth
    row = windows.summary(sum(tokens[TARGET] for tokens in batches) * ranks, updates, updates * adam_seconds)
    products_ms = row["ms_per_update"] - 1000 * adam_seconds
    operations = sum(6 * tokens[side] * outputs * inputs for tokens in batches for side, outputs, inputs in shapes)
    return row | {
        "parameters": parameters,
        "products_ms": products_ms,
        "adam_ms": 1000 * adam_seconds,
        "teraflops": operations / updates / products_ms / 1e9,
        "bandwidth": bandwidth,
    }


def _multiply(shapes: Sequence[Matrix], batches: Tokens, dtype: torch.dtype, windows: timing.Windows) -> None:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=timing.device())

    weights = [(random(outputs, inputs), random(outputs, inputs)) for _, outputs, inputs in shapes]
    widths, rows = {width for matrix in shapes for width in matrix[1:]}, max(map(max, batches))
    given, made = ({width: random(rows, width) for width in widths} for _ in range(2))

    def products(counts: Tokens) -> None:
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

    products(batches[:1])
    (one_pass,) = timing.recorded(lambda: products(batches))
    timing.run_passes(one_pass, windows)
