"""Dropout on its own. It is its own backward pass: apply the same `Dropout` to the gradient."""

from __future__ import annotations

from typing import Any

from lsaccel.ops.contract import CHUNK, Backend, Call, Dropout, Int, Out, Tensor, ceil_div, kernel
from lsaccel.ops.random import dropout_factors

_THREADS = 256
_CHUNKS_PER_THREAD = 2


def apply_dropout(backend: Backend, x: Tensor, dropout: Dropout) -> Tensor:
    """`x`, of any shape, with the mask applied in memory order."""
    shape, dtype = backend.shape(x), backend.dtype(x)
    count = 1
    for size in shape:
        count = count * size
    (y,) = backend.run(
        Call(
            kernel("rowwise/dropout.cu", "dropout", dtype, THREADS=_THREADS, ITEMS=_CHUNKS_PER_THREAD),
            (ceil_div(count, _THREADS * _CHUNKS_PER_THREAD * CHUNK),),
            _THREADS,
            (x, Out(tuple(shape), dtype), Int(count), *dropout.args()),
            _reference,
        )
    )
    return y


def _reference(x: Any, y: Any, count: int, seed: Any, site: int, rate: float) -> None:
    row = x.reshape(1, count)
    y[...] = (row * dropout_factors(row, seed, site, rate)).reshape(y.shape)
