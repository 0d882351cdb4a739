"""E4M3 copies of the matrices in a flat buffer of weights, which Adam writes as it updates them.

Adam uses the scales that it finds. `settle_copies` then casts anew each matrix that needs another.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from lsaccel.ops.contract import Backend, Call, InOut, Out, Tensor, c_type, expect, kernel
from lsaccel.ops.fp8.cast import sampled_exponent
from lsaccel.ops.fp8.formats import E4M3, LOWEST_SCALE
from lsaccel.ops.rounding import rounded

SCALE_PITCH = 4  # `AlignedScale` in fp8/scales.cuh
_THREADS = 256
_BLOCKS = 24  # for each matrix. Few, since they usually have nothing to do
_STANDS = 1000.0


class Matrix(NamedTuple):
    """Where a weight starts in the flat buffer and among the copies. Both are multiples of `CHUNK`."""

    start: int
    first_byte: int
    outputs: int
    inputs: int

    @property
    def size(self) -> int:
        return self.outputs * self.inputs


class Copies(NamedTuple):
    matrices: Tensor  # int64 [matrices, len(Matrix)]
    data: Tensor  # uint8 [bytes]
    scales: Tensor  # float32 [matrices, SCALE_PITCH], of which only the first column counts
    stale: Tensor  # int32 [matrices]: not zero where a copy is out of date, or an element did not fit its scale
    shadow_dtype: str | None = None  # what the weights are rounded to first, as under autocast

    def read_dtype(self, stored: str) -> str:
        """The type in which the products would read weights of type `stored`."""
        dtype = self.shadow_dtype or stored
        if dtype not in ("float16", "bfloat16"):
            raise ValueError(f"FP8 copies are made of 16-bit weights, and these are {dtype}")
        return dtype


def settle_copies(backend: Backend, weights: Tensor, copies: Copies) -> Copies:
    """Leaves each copy as `cast_input` would make it."""
    stored, count = backend.dtype(weights), backend.shape(copies.matrices)[0]
    dtype = copies.read_dtype(stored)
    expect(backend, "the matrices", copies.matrices, (count, len(Matrix._fields)), "int64")
    expect(backend, "the scales", copies.scales, (count, SCALE_PITCH), "float32")
    expect(backend, "the stale marks", copies.stale, (count,), "int32")

    def launch(entry: str, reference: Any, *args: Any) -> list[Tensor]:
        compiled = kernel("fp8/weight_copies.cu", entry, dtype, STORED=c_type(stored))
        reference = functools.partial(reference, dtype)
        return backend.run(Call(compiled, (_BLOCKS, count), _THREADS, (weights, copies.matrices, *args), reference))

    (notes,) = launch("measure_weights", _measure, copies.scales, copies.stale, Out((count, 1 + _BLOCKS), "float32"))
    written = map(InOut, (copies.data, copies.scales, copies.stale))
    data, scales, stale = launch("recast_weights", _recast, notes, *written)
    return copies._replace(data=data, scales=scales, stale=stale)


def write_with_scale(values: np.ndarray, data: np.ndarray, scale: float) -> bool:
    """For Adam's reference. Returns whether every element fitted."""
    scaled = values * (1 / np.float32(scale))
    data[...] = E4M3.encode(scaled, 0)
    return bool((np.abs(scaled) <= E4M3.largest).all())


def _measure(dtype: str, weights: Any, matrices: Any, scales: Any, stale: Any, notes: Any) -> None:
    notes[...] = 0
    for index, matrix in enumerate(map(Matrix._make, matrices.tolist())):
        weight = rounded(weights[matrix.start :][: matrix.size], dtype).reshape(matrix.outputs, -1)
        guessed = sampled_exponent(E4M3, weight)
        stands = not stale[index] and scales[index, 0] == 2.0**guessed and guessed > LOWEST_SCALE
        notes[index, :2] = (_STANDS, 0) if stands else (guessed, np.abs(weight).max())


def _recast(dtype: str, weights: Any, matrices: Any, notes: Any, data: Any, scales: Any, stale: Any) -> None:
    for index, matrix in enumerate(map(Matrix._make, matrices.tolist())):
        if notes[index, 0] != _STANDS:
            exponent, stale[index] = E4M3.settle_into(scales[index], notes[index]), 0
            weight = rounded(weights[matrix.start :][: matrix.size], dtype)
            data[matrix.first_byte :][: matrix.size] = E4M3.encode(weight, exponent)
