"""Times the op alone, forward plus backward, in a graph. A task for a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from lsaccel.bench.harness import timing
from lsaccel.bench.kernels.torch_attention import attend, fastest_backend
from lsaccel.bench.linear_attention.cells import ATTENTION_HEAD_SIZE, GLA_HEADS, LengthCell
from lsaccel.bench.linear_attention.measuring import peak_bytes, random, timed
from lsaccel.engine.backend import backend_for
from lsaccel.engine.batch.packing import Packing
from lsaccel.ops.attention import Heads, attention_backward, attention_forward
from lsaccel.ops.linear_attention import (
    Columns,
    LinearHeads,
    Operands,
    linear_attention_backward,
    linear_attention_forward,
)


def rehearse(cell: LengthCell) -> None:
    with timing.capturable():
        _work(cell)()
    timing.release_memory()


def measure(cell: LengthCell) -> dict[str, Any]:
    with timing.capturable():
        work = _work(cell)
        row = {"bytes": peak_bytes(work), **timed(timing.recorded(work)[0], 7 * cell.repeats)}
    return row | ({"backend": pytorch_backend(cell)} if cell.system == "pytorch" else {})


def pytorch_backend(cell: LengthCell) -> str:
    """The fastest for the cell's shape."""
    return _fastest(cell._replace(kind="op"))


@functools.cache
def _fastest(cell: LengthCell) -> str:
    with timing.capturable():
        return fastest_backend(_pytorch(cell))


def _pytorch(cell: LengthCell) -> Callable[[str], object]:
    *qkv, d_out = (random(cell, cell.sequences, cell.length, cell.model.width).requires_grad_() for _ in range(4))
    q, k, v = qkv
    return lambda backend: torch.autograd.grad(
        attend(q, k, v, cell.model.attention_heads, 0, True, backend), qkv, d_out
    )


def _work(cell: LengthCell) -> Callable[[], object]:
    if cell.system == "pytorch":
        return functools.partial(_pytorch(cell), pytorch_backend(cell))
    rows, width, device = cell.sequences * cell.length, cell.model.width, timing.device()
    spans = Packing.on_device(cell.sequences, cell.length, device).self_spans(device, causal=True)
    d_out = random(cell, rows, width)
    backend = backend_for(d_out)
    if cell.system == "lsaccel":
        qkv, heads = random(cell, rows, 3 * width), Heads(cell.model.attention_heads, ATTENTION_HEAD_SIZE)

        def both_passes() -> object:
            out, log_sum_exp = attention_forward(backend, qkv, None, spans, heads)
            return attention_backward(backend, d_out, qkv, None, out, log_sum_exp, spans, heads)

        return both_passes
    q, k, v = (Columns(random(cell, rows, size)) for size in (width // 2, width // 2, width))
    log_decay = functional.logsigmoid(random(cell, rows, width // 2)) / 16
    operands = Operands(
        q, k, v, log_decay, LinearHeads(GLA_HEADS, width // 2 // GLA_HEADS, width // GLA_HEADS), spans.keys
    )

    def scan() -> object:
        out, chunks = linear_attention_forward(backend, operands)
        return out, linear_attention_backward(backend, d_out, operands, chunks)

    return scan
