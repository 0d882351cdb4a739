"""Masked or causal softmax over the last dimension. A row with nothing left gives zeros."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import CHUNK, Backend, Call, Int, Out, Size, Tensor, ceil_div, expect, kernel

_THREADS = 128
# The entries of softmax.cu: the longest row that each holds in registers, and its lanes for a row of 16 and 32 bits.
_SIZE_CLASSES = (
    *((32, 2, 4), (64, 4, 8), (96, 4, 8), (128, 16, 16), (192, 8, 32)),
    *((256, 16, 32), (320, 32, 16), (512, 16, 32), (768, 32, 32), (1024, 32, 32)),
)


def softmax_forward(backend: Backend, x: Tensor, padding: Tensor | None = None, causal: bool = False) -> Tensor:
    """`x` is `[batch, ..., queries, keys]`. `padding`, uint8 `[batch, keys]`, is non-zero at keys to leave out.

    With `causal`, query i sees keys 0 to i.
    """
    shape, dtype = tuple(backend.shape(x)), backend.dtype(x)
    if len(shape) < (2 if causal or padding is not None else 1):
        raise ValueError(f"softmax needs more dimensions than {shape}")
    expect(backend, "the padding mask", padding, (shape[0], shape[-1]), "uint8")
    rows = _product(shape[:-1])
    variant, grid = _geometry("forward", dtype, rows, shape[-1])
    sizes = (Int(rows), Int(shape[-1]), Int(_product(shape[1:-1])), Int(shape[-2] if causal else 0))
    return backend.run(Call(variant, grid, _THREADS, (x, padding, Out(shape, dtype), *sizes), _forward_reference))[0]


def softmax_backward(backend: Backend, d_y: Tensor, y: Tensor) -> Tensor:
    shape, dtype = tuple(backend.shape(y)), backend.dtype(y)
    expect(backend, "the gradient", d_y, shape, dtype)
    rows = _product(shape[:-1])
    variant, grid = _geometry("backward", dtype, rows, shape[-1])
    args = (d_y, y, Out(shape, dtype), Int(rows), Int(shape[-1]))
    return backend.run(Call(variant, grid, _THREADS, args, _backward_reference))[0]


def _product(sizes: tuple[Size, ...]) -> Size:
    product = 1
    for size in sizes:
        product = product * size
    return product


def _geometry(direction: str, dtype: str, rows: Size, keys: Size) -> tuple[Kernel, tuple[Size]]:
    known = isinstance(keys, int)
    name, *lanes = next((each for each in _SIZE_CLASSES if known and keys <= each[0]), ("long", 32, 32))
    whole = int(known and keys % CHUNK == 0)
    variant = kernel("rowwise/softmax.cu", f"softmax_{direction}_{name}", dtype, THREADS=_THREADS, WHOLE=whole)
    return variant, (ceil_div(rows, _THREADS // lanes[dtype == "float32"]),)


def _forward_reference(x: Any, padding: Any, y: Any, rows: int, keys: int, batch_rows: int, queries: int) -> None:
    if not keys:
        return
    scores = x.copy()
    if padding is not None:
        np.copyto(scores.reshape(-1, batch_rows, keys), -np.inf, where=padding[:, None] != 0)
    if queries:
        np.copyto(scores, -np.inf, where=np.arange(keys) > np.arange(queries)[:, None])
    np.exp(scores - np.maximum(scores.max(axis=-1, keepdims=True), np.finfo(x.dtype).min), out=y)
    total = y.sum(axis=-1, keepdims=True)
    y /= np.where(total == 0, 1, total)


def _backward_reference(d_y: Any, y: Any, d_x: Any, rows: int, keys: int) -> None:
    d_x[...] = y * (d_y - (d_y * y).sum(axis=-1, keepdims=True))
