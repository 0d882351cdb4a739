"""Ids, positions and sentence bounds of a batch that stays padded on the right, made on the device.

Packing needs the token count on the host, which a TensorFlow graph has only after waiting for the GPU.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import Backend, Call, Int, Out, Size, Tensor, ceil_div, expect

_THREADS = 256


def narrow_ids(backend: Backend, ids: Tensor, ignored: int | None = None) -> Tensor:
    """int64 `[rows]` as int32. TensorFlow's own cast would send them through the host, where it keeps int32.

    An id that is too large, or negative and not `ignored`, becomes one that no vocabulary has.
    """
    expect(backend, "ids", ids, (None,), "int64")
    (rows,) = backend.shape(ids)
    args = (ids, Out((rows,), "int32"), Int(rows), Int(ignored or 0))
    return backend.run(Call(_kernel("narrow_ids"), (ceil_div(rows, _THREADS),), _THREADS, args, _narrow))[0]


def padded_positions(backend: Backend, batch: Size, length: Size) -> Tensor:
    """Each row's position in its sentence, as int32 `[batch * length]`."""
    rows = batch * length
    args = (Out((rows,), "int32"), Int(rows), Int(length))
    return backend.run(Call(_kernel("padded_positions"), (ceil_div(rows, _THREADS),), _THREADS, args, _positions))[0]


def padded_bounds(backend: Backend, lengths: Tensor | None, batch: Size, length: Size) -> Tensor:
    """The bounds that `ops.spans` takes. The first `lengths` (int64 `[batch]`) rows of a sentence are keys, or all."""
    expect(backend, "lengths", lengths, (batch,), "int64")
    args = (lengths, Out((batch, 4), "int32"), Int(batch), Int(length))
    return backend.run(Call(_kernel("padded_bounds"), (ceil_div(batch, _THREADS),), _THREADS, args, _bounds))[0]


def _kernel(entry: str) -> Kernel:
    return Kernel("packing/padded_rows.cu", entry, (("THREADS", _THREADS),))


def _narrow(ids: Any, narrowed: Any, rows: int, ignored: int) -> None:
    narrowed[:] = np.where((ids == ids.astype(np.int32)) & ((ids >= 0) | (ids == ignored)), ids, np.iinfo(np.int32).max)


def _positions(positions: Any, rows: int, length: int) -> None:
    positions[:] = np.arange(rows) % length


def _bounds(lengths: Any, bounds: Any, batch: int, length: int) -> None:
    begin = np.arange(batch) * length
    keys = length if lengths is None else lengths.clip(0, length)
    bounds[...] = np.stack([begin, begin + length, begin, begin + keys], axis=1)
