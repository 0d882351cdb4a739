"""The gradient of the source's keys and values in E5M2, of which each layer's cross-attention writes some columns.

The layers start from one guess of the scale. One whose maximum does not fit it takes a scale of its own, and
`settle_kv_gradient` then brings them together.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import Backend, Call, InOut, Int, Out, Parameter, Tensor
from lsaccel.ops.fp8.cast import Scaled
from lsaccel.ops.fp8.formats import E5M2

NOTES_PITCH = 4  # `Notes` in fp8/attention/notes.cuh
_THREADS = 256


@dataclass
class KvGradient:
    """For one backward pass. Its tensors are written in place."""

    by_rows: Tensor  # uint8 [keys, columns]
    by_columns: Tensor  # uint8 [columns, pitch]
    notes: Tensor  # float32 [layers, NOTES_PITCH]
    bias: Parameter | None = None  # of the product that made the keys and values; attention adds to its gradient
    guessed: bool = False


def settle_kv_gradient(backend: Backend, gradient: KvGradient) -> tuple[Scaled, Scaled]:
    """Comes after every layer's backward pass. Returns the matrix by rows and by columns."""
    (rows, columns), pitch = backend.shape(gradient.by_rows), backend.shape(gradient.by_columns)[1]
    layers = backend.shape(gradient.notes)[0]
    args = gradient.notes, InOut(gradient.by_rows), InOut(gradient.by_columns), Out((1,), "float32")
    sizes = map(Int, (layers, rows, columns // layers, pitch))
    align, grid = Kernel("fp8/attention/align_scales.cu", "align_scales", ()), (2 * backend.device.multiprocessors,)
    by_rows, by_columns, scale = backend.run(Call(align, grid, _THREADS, (*args, *sizes), _reference))
    return Scaled(by_rows, scale), Scaled(by_columns, scale)


def _reference(notes: Any, by_rows: Any, by_columns: Any, scale: Any, layers: int, *_sizes: int) -> None:
    guessed, maxima = notes[0, 0], notes[:, 1]
    exponent = E5M2.settle_into(scale, np.append(guessed, maxima))
    for largest, *parts in zip(maxima, np.hsplit(by_rows, layers), np.vsplit(by_columns, layers), strict=True):
        if (shift := E5M2.settle(int(guessed), float(largest)) - exponent) < 0:
            for part in parts:
                part[...] = E5M2.encode(E5M2.decode(part), -shift)
