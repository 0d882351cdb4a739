"""Ids, positions and attention spans of a batch that stays padded on the right, made on the device.

Packing needs the token count on the host, which a TensorFlow graph has only after waiting for the GPU.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.attention import Spans, are_long
from lsaccel.ops.contract import Backend, Call, Int, Out, Size, Tensor, ceil_div, expect

_THREADS = 256


def narrow_ids(backend: Backend, ids: Tensor) -> Tensor:
    """int64 `[rows]` as int32. TensorFlow's own cast would send them through the host, where it keeps int32."""
    expect(backend, "ids", ids, (None,), "int64")
    (rows,) = backend.shape(ids)
    args = (ids, Out((rows,), "int32"), Int(rows))
    return backend.run(Call(_kernel("narrow_ids"), (ceil_div(rows, _THREADS),), _THREADS, args, _narrow))[0]


def padded_positions(backend: Backend, batch: Size, length: Size) -> Tensor:
    """Each row's position in its sentence, as int32 `[batch * length]`."""
    rows = batch * length
    args = (Out((rows,), "int32"), Int(rows), Int(length))
    return backend.run(Call(_kernel("padded_positions"), (ceil_div(rows, _THREADS),), _THREADS, args, _positions))[0]


def padded_spans(
    backend: Backend,
    lengths: Tensor | None,
    batch: Size,
    queries: Size,
    keys: Size,
    *,
    causal: bool = False,
    decoding: bool = False,
) -> Spans:
    """Spans for `queries` and `keys` rows a sentence, of which the first `lengths` (int64 `[batch]`) keys are real.

    With `causal`, the queries stand at the last positions of the keys. `decoding` spans have no backward pass.
    """
    expect(backend, "lengths", lengths, (batch,), "int64")
    longer = queries if decoding else queries + keys - backend.minimum(queries, keys)
    args = (
        *(lengths, Out((batch * queries, 2), "int32"), None if decoding else Out((batch * keys, 2), "int32")),
        *map(Int, (batch, queries, keys, int(causal))),
    )
    spans = backend.run(Call(_kernel("padded_spans"), (ceil_div(batch * longer, _THREADS),), _THREADS, args, _spans))
    return Spans(spans[0], None if decoding else spans[1], decoding, are_long(queries, keys, causal))


def _kernel(entry: str) -> Kernel:
    return Kernel("packing/padded_rows.cu", entry, (("THREADS", _THREADS),))


def _narrow(ids: Any, narrowed: Any, rows: int) -> None:
    narrowed[:] = np.where(ids == ids.astype(np.int32), ids, np.iinfo(np.int32).max)


def _positions(positions: Any, rows: int, length: int) -> None:
    positions[:] = np.arange(rows) % length


def _spans(lengths: Any, key_spans: Any, query_spans: Any, batch: int, queries: int, keys: int, causal: int) -> None:
    sentences, past = np.arange(batch)[:, None], keys - queries
    real = keys if lengths is None else lengths.clip(0, keys)[:, None]
    seen = np.clip(past + np.arange(queries) + 1 if causal else keys, 0, real)
    key_spans = key_spans.reshape(batch, queries, 2)
    key_spans[..., 0], key_spans[..., 1] = sentences * keys, sentences * keys + seen
    if query_spans is not None:
        first = np.where(np.arange(keys) < real, np.clip(np.arange(keys) - past, 0, queries) if causal else 0, queries)
        query_spans = query_spans.reshape(batch, keys, 2)
        query_spans[..., 0], query_spans[..., 1] = sentences * queries + first, (sentences + 1) * queries
