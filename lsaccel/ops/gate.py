"""A choice between two tensors that is made on the device, so that one graph serves either outcome."""

from __future__ import annotations

from typing import Any

from lsaccel.ops.contract import CHUNK, Backend, Call, Int, Out, Tensor, ceil_div, expect, kernel

_THREADS = 256


def apply_gate(backend: Backend, gates: Tensor, index: int, if_open: Tensor | None, if_shut: Tensor | None) -> Tensor:
    """One of two `[rows, width]` tensors, by whether the int32 `gates[index]` is non-zero. None stands for zeros."""
    given = if_shut if if_open is None else if_open
    (rows, width), dtype = backend.shape(given), backend.dtype(given)
    expect(backend, "the gates", gates, (None,), "int32")
    expect(backend, "the other input", if_shut, (rows, width), dtype)
    entry = kernel("rowwise/gate.cu", "apply_gate", dtype, THREADS=_THREADS)
    args = (gates, if_open, if_shut, Out((rows, width), dtype), Int(index), Int(rows * width))
    return backend.run(Call(entry, (ceil_div(rows * width, _THREADS * CHUNK),), _THREADS, args, _reference))[0]


def _reference(gates: Any, if_open: Any, if_shut: Any, y: Any, index: int, count: int) -> None:
    chosen = if_open if gates[index] else if_shut
    y[...] = 0 if chosen is None else chosen
