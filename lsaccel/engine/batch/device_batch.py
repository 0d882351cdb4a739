"""A batch's place on the device, at the fixed addresses that graphs read."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lsaccel.engine.batch.packing import Packing, Shape
from lsaccel.engine.batch.tokens import FILLER, SOURCE, Kept, Tokens
from lsaccel.ops.attention import Spans
from lsaccel.ops.contract import Backend
from lsaccel.ops.spans import NO_SENTENCE, cross_spans, self_spans

_SEED_WORDS = 4


class Rows(NamedTuple):
    """One side of a batch on the device. All are int32."""

    ids: Any
    positions: Any
    targets: Any
    bounds: Any
    gates: Any


class Contents(NamedTuple):
    """What `DeviceBatch.load` writes for one side."""

    packing: Packing
    tokens: Tokens | None = None
    first_position: int = 0
    kept: Kept = None


class DeviceBatch:
    """Room for a batch at fixed addresses, filled by one copy.

    `limits` are the most rows of the source and of the target, and `layers` is the depth of the deeper side.
    """

    def __init__(self, device: torch.device, limits: Sequence[int], layers: int) -> None:
        sentences, gates = max(limits), layers + -layers % 4
        self._sizes = [_SEED_WORDS, *(size for limit in limits for size in (limit, limit, limit, 4 * sentences, gates))]
        self._words = torch.empty(sum(self._sizes), dtype=torch.int32, device=device)
        seed, self._sides = _lay_out(self._words.split(self._sizes))
        self.seed = seed[:2].view(torch.int64)
        self._staging = collections.deque[_Staging]()

    def load(self, sides: Sequence[Contents | None], seed: int = 0) -> None:
        staging = self._free_staging()
        staging.seed[0] = seed
        for contents, rows in zip(sides, staging.sides, strict=True):
            if contents is not None:
                _write(contents, rows)
        self._words.copy_(staging.words, non_blocking=True)
        if staging.copied is not None:
            staging.copied.record(torch.cuda.current_stream(self._words.device))
        for contents, rows in zip(sides, self._sides, strict=True):
            if contents is not None and isinstance(bounds := contents.packing.bounds, torch.Tensor):
                rows.bounds[: len(bounds)] = bounds

    def rows(self, side: int, count: int) -> Rows:
        """The first `count` rows of `SOURCE` or `TARGET`."""
        ids, positions, targets, bounds, gates = self._sides[side]
        return Rows(ids[:count], positions[:count], targets[:count], bounds, gates)

    def spans(self, backend: Backend, side: int, shape: Shape, source_rows: int | None) -> tuple[Spans, Spans | None]:
        """Launches the kernels that make a side's spans, and with `source_rows` those of its cross-attention."""
        bounds, source = self._sides[side].bounds, self._sides[SOURCE].bounds
        own = self_spans(backend, bounds, shape.rows, shape.causal, shape.long)
        if source_rows is None:
            return own, None
        return own, cross_spans(backend, bounds, shape.rows, source, source_rows, shape.long_cross)

    def _free_staging(self) -> _Staging:
        """The oldest host buffer if the GPU has read it, or else a new one."""
        staging, on_gpu = self._staging, self._words.is_cuda
        if staging and (staging[0].copied is None or staging[0].copied.query()):
            staging.rotate(-1)
        else:
            words = torch.zeros(len(self._words), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
            seed, sides = _lay_out([field.numpy() for field in words.split(self._sizes)])
            staging.append(_Staging(words, seed[:2].view(np.int64), sides, torch.cuda.Event() if on_gpu else None))
        return staging[-1]


class _Staging(NamedTuple):
    words: torch.Tensor
    seed: np.ndarray
    sides: list[Rows]
    copied: torch.cuda.Event | None


def _lay_out(fields: Sequence[Any]) -> tuple[Any, list[Rows]]:
    count = len(Rows._fields)
    sides = [Rows(*fields[start : start + count]) for start in range(1, len(fields), count)]
    return fields[0], [rows._replace(bounds=rows.bounds.reshape(-1, 4)) for rows in sides]


def _write(contents: Contents, rows: Rows) -> None:
    packing, tokens, first_position, kept = contents
    rows.bounds[packing.batch :] = NO_SENTENCE
    if isinstance(packing.bounds, np.ndarray):
        rows.bounds[: packing.batch] = packing.bounds
    if kept is not None:
        rows.gates[: len(kept)] = kept
    if tokens is not None:
        for field, values in zip(rows, (tokens.ids, tokens.positions + first_position, tokens.targets), strict=False):
            if values is not None:
                field[: packing.rows], field[packing.rows :] = values, FILLER
