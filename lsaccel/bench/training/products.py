"""An update's matrix products alone, at the batches' real token counts, and one pass of Adam.

The products are replayed from a graph, on random data. Adam's pass is its bytes at the bandwidth of a large copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.bench.harness import timing, turn
from lsaccel.bench.training.workload import DTYPES, Timing
from lsaccel.engine.backend import backend_for
from lsaccel.engine.run.fp8 import check_support
from lsaccel.ops.contract import ceil_div
from lsaccel.ops.fp8.cast import MULTIPLE, Scaled, pitch_for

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
    fp8: bool = False,
) -> dict[str, Any]:
    """For `batches` that make `updates` in all."""
    timing.start_device()
    widths = {width for matrix in shapes for width in matrix[1:]}
    turn.claim(2 + (4 * parameters + 4 * sum(widths) * max(map(max, batches))) / (1 << 30))
    with timing.capturable():
        windows = timing.Windows(repeats)
        products = (_fp8_products if fp8 else _products)(shapes, batches, DTYPES[precision])
        products(batches[:1])
        timing.run_passes(timing.recorded(functools.partial(products, batches))[0], windows)
        bandwidth = timing.copy_bandwidth()
    adam_seconds = ADAM_BYTES * parameters / bandwidth
    row = windows.summary(sum(tokens[TARGET] for tokens in batches), updates, updates * adam_seconds)
    return row | {"parameters": parameters, "adam_ms": 1000 * adam_seconds, "bandwidth": bandwidth}


def _products(shapes: Sequence[Matrix], batches: Tokens, dtype: str) -> Callable[[Tokens], None]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, dtype), device=timing.device())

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

    return products


def _fp8_products(shapes: Sequence[Matrix], batches: Tokens, dtype: str) -> Callable[[Tokens], None]:
    """Every product in FP8, with its factors already cast and transposed."""
    check_support(timing.device(), getattr(torch, dtype))
    scale = torch.ones(1, device=timing.device())
    multiply = functools.partial(backend_for(scale).fp8_matmul, dtype=dtype)
    shapes = [Matrix(side, *(ceil_div(size, MULTIPLE) * MULTIPLE for size in sizes)) for side, *sizes in shapes]
    most = pitch_for(max(map(max, batches))) * max(size for matrix in shapes for size in matrix[1:])

    def random(size: int, kind: torch.dtype) -> torch.Tensor:
        return torch.randn(size, dtype=torch.float16, device=timing.device()).to(kind).view(torch.uint8)

    def matrix(buffer: torch.Tensor, rows: int, columns: int) -> Scaled:
        return Scaled(buffer[: rows * columns].view(rows, columns), scale)

    x, d_y = random(most, torch.float8_e4m3fn), random(most, torch.float8_e5m2)
    weights = [random(outputs * inputs, torch.float8_e4m3fn) for _, outputs, inputs in shapes]

    def products(counts: Tokens) -> None:
        for tokens in counts:
            for (side, outputs, inputs), weight in zip(shapes, weights, strict=True):
                multiply(matrix(x, tokens[side], inputs), matrix(weight, outputs, inputs), gradient=False)
            for (side, outputs, inputs), weight in zip(shapes[::-1], weights[::-1], strict=True):
                pitch = pitch_for(tokens[side])
                multiply(matrix(d_y, tokens[side], outputs), matrix(weight, inputs, outputs), gradient=True)
                multiply(matrix(d_y, outputs, pitch), matrix(x, inputs, pitch), gradient=True)

    return products
