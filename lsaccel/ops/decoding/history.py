"""What a decoder keeps of each hypothesis besides its sublayers' states: its ancestry, and where it attended."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import Backend, Call, InOut, Int, Tensor, ceil_div, expect

_THREADS = 128


def _kernel(entry: str) -> Kernel:
    return Kernel("decoding/history.cu", entry, (("THREADS", _THREADS),))


def extend_ancestry(backend: Backend, index: Tensor, parents: Tensor, entries: Tensor, ancestry: Tensor) -> None:
    """In half `index % 2` of `ancestry [2, most rows, steps]`, gives each row its parent's entries and then its own."""
    (rows,), (_, most_rows, steps) = backend.shape(parents), backend.shape(ancestry)
    expect(backend, "index", index, (1,), "int32")
    expect(backend, "parents", parents, (rows,), "int32")
    expect(backend, "entries", entries, (rows,), "int32")
    expect(backend, "the ancestry table", ancestry, (2, None, None), "int32")
    if rows > most_rows:
        raise ValueError(f"the ancestry table has room for {most_rows} rows, not for {rows}")
    args = (index, parents, entries, InOut(ancestry), Int(rows), Int(most_rows), Int(steps))
    backend.run(Call(_kernel("extend_ancestry"), (ceil_div(32 * rows, _THREADS),), _THREADS, args, _extend_reference))


def mean_attention(
    backend: Backend,
    scores: Tensor,
    sources: Tensor,
    places: Tensor | None,
    weights: Tensor,
    used_heads: int,
    share: float = 1.0,
    add: bool = False,
) -> None:
    """Writes the mean softmax of the first heads of `scores [rows, heads, keys]` to the rows `places` of `weights`.

    A negative place is skipped, and without `places` each row has its own. Each model of an ensemble adds its `share`.
    """
    rows, heads, keys = backend.shape(scores)
    expect(backend, "sources", sources, (rows, 2), "int32")
    expect(backend, "places", places, (rows,), "int32")
    expect(backend, "weights", weights, (rows if places is None else None, keys), backend.dtype(scores))
    used = min(used_heads, heads)
    args = (scores, sources, places, InOut(weights), Int(heads), Int(used), Int(keys), Int(add), float(share))
    backend.run(Call(_kernel("mean_attention"), (rows,), _THREADS, args, _mean_reference, 8 * used))


def _extend_reference(
    index: Any, parents: Any, entries: Any, ancestry: Any, rows: int, most_rows: int, steps: int
) -> None:
    last, live = int(index[0]), np.flatnonzero(parents >= 0)
    ancestry[last % 2, live, :last] = ancestry[1 - last % 2, parents[live], :last]
    ancestry[last % 2, live, last] = entries[live]


def _mean_reference(
    scores: Any, sources: Any, places: Any, weights: Any, heads: int, used: int, keys: int, add: int, share: float
) -> None:
    places = np.arange(len(scores)) if places is None else places
    seen = np.arange(keys) < sources[:, 1:] - sources[:, :1]
    masked = np.where(seen[:, None], scores[:, :used], -np.inf)
    with np.errstate(invalid="ignore"):
        powers = np.exp(masked - masked.max(axis=2, keepdims=True))
        means = np.where(seen, (powers / powers.sum(axis=2, keepdims=True)).mean(axis=1), 0)
    written = places[places >= 0]
    weights[written] = share * means[places >= 0] + (weights[written] if add else 0)
