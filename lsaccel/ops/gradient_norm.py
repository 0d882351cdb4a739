"""The Euclidean norm of flat gradients: summed in a fixed order, and finite whenever they all are."""

from __future__ import annotations

import numpy as np

from lsaccel.ops.contract import Backend, Call, Int, Out, Tensor, expect, kernel
from lsaccel.ops.flat_tiles import TILE, count_tiles, list_tiles

_THREADS = 256
_FINAL_THREADS = 512


def square_sums(
    backend: Backend, gradients: Tensor, tiles: Tensor | None = None, groups: Tensor | None = None
) -> Tensor:
    """The sum of squares of each tile of a vector, as float64.

    With `tiles` (see `cut_into_tiles`) only those ranges are read, and with `groups`
    (int32 `[slots]`) only the slots whose entry is not negative.
    """
    dtype = backend.dtype(gradients)
    expect(backend, "gradients", gradients, (None,), dtype)
    expect(backend, "groups", groups, (None,), "int32")
    (size,) = backend.shape(gradients)
    count = count_tiles(backend, tiles, size)
    entry = kernel("optim/gradient_norm.cu", "square_sums", dtype, TILE=TILE, THREADS=_THREADS)
    args = (gradients, tiles, groups, Int(size), Out((count,), "float64"))
    return backend.run(Call(entry, (count,), _THREADS, args, _square_sums))[0]


def gradient_norm(backend: Backend, sums: Tensor) -> Tensor:
    """The norm, as float64 `[1]`, from the `square_sums` of one buffer or of several joined end to end."""
    expect(backend, "sums", sums, (None,), "float64")
    entry = kernel("optim/gradient_norm.cu", "gradient_norm", "float32", TILE=TILE, THREADS=_FINAL_THREADS)
    args = (sums, Int(backend.shape(sums)[0]), Out((1,), "float64"))
    return backend.run(Call(entry, (1,), _FINAL_THREADS, args, _gradient_norm))[0]


def _square_sums(
    gradients: np.ndarray, tiles: np.ndarray | None, groups: np.ndarray | None, size: int, sums: np.ndarray
) -> None:
    sums[:] = 0.0
    with np.errstate(all="ignore"):
        for index, (start, end, slot, _) in enumerate(list_tiles(tiles, size)):
            if groups is None or groups[slot] >= 0:
                part = gradients[start:end].astype(np.float64)
                sums[index] = part @ part


def _gradient_norm(sums: np.ndarray, count: int, norm: np.ndarray) -> None:
    norm[0] = np.sqrt(sums[:count].sum())
