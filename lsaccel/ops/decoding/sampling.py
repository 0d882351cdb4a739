"""Draws each hypothesis' next token from its candidates, under top-k and top-p."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import Backend, Call, Int, Out, Tensor
from lsaccel.ops.decoding.candidates import Candidates
from lsaccel.ops.decoding.tables import Sampling, Tables
from lsaccel.ops.random import philox

_THREADS = 1024  # a block reads its row dozens of times, and waits on those loads
_KERNEL = Kernel("decoding/sampling.cu", "draw_token", (("THREADS", _THREADS),))


def draw_token(
    backend: Backend, candidates: Candidates, tables: Tables, sampling: Sampling, seed: Tensor
) -> Candidates:
    """Leaves one candidate in each row, for a search with a beam of one. `seed` is one int64."""
    rows, slices, count = backend.shape(candidates.values)
    args = (
        *(*candidates, tables.index, tables.slots, tables.entries, seed),
        *(Out((rows, slices, 1), "float32"), Out((rows, slices, 1), "int32")),
        *(Int(slices), Int(slices * count), Int(sampling.top_k), float(sampling.top_p)),
    )
    return Candidates(candidates.statistics, *backend.run(Call(_KERNEL, (rows,), _THREADS, args, _reference)))


@np.errstate(over="ignore", invalid="ignore")
def _reference(
    statistics: Any,
    values: Any,
    tokens: Any,
    index: Any,
    slots: Any,
    entries: Any,
    seed: Any,
    drawn_values: Any,
    drawn_tokens: Any,
    slices: int,
    width: int,
    top_k: int,
    top_p: float,
) -> None:
    drawn_values[...], drawn_tokens[...] = -np.inf, -1
    for row in np.flatnonzero(entries[: len(values)] >= 0):
        own = values[row].ravel()
        columns = np.flatnonzero(own > -np.inf)
        if not columns.size:
            continue
        ranked = np.sort(own[columns])[::-1]
        top = ranked[0]
        if 0 < top_k < len(ranked):
            ranked = ranked[ranked >= ranked[top_k - 1]]
        if top_p < 1:
            sums = np.exp(ranked - top).cumsum(dtype=np.float64)
            total = sums[-1] if top_k else (statistics[row, :, 1] * np.exp(statistics[row, :, 0] - top)).sum()
            ranked = ranked[: np.searchsorted(sums, top_p * total) + 1]
        columns = columns[own[columns] >= ranked[-1]]
        ids = columns if tokens is None else tokens[row].ravel()[columns]
        bits = philox(seed, int(index[0]), ids.astype(np.int64) | int(slots[row]) << 32)[:, 0]
        uniform = np.minimum((bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-32), np.float32(1 - 2**-24))
        winner = (own[columns] - top - np.log(-np.log1p(-uniform))).argmax()
        drawn_values[row, 0], drawn_tokens[row, 0] = own[columns[winner]], ids[winner]
