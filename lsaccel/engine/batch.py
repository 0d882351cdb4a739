"""A batch of sentences as rows on the host, and its place on the device."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lsaccel.blocks.model import Side
from lsaccel.engine.packing import Packing
from lsaccel.errors import UserError
from lsaccel.ops.spans import NO_SENTENCE

FILLER = -1  # the id, position and target of a row that holds no token
SOURCE, TARGET = 0, 1

_SEED_WORDS = 4

Kept = Sequence[bool] | None  # LayerDrop's choice for one side: which layers run. None turns it off.


class Tokens:
    """One side's ids, with a row for each as `packing` says. A position counts from the side's `first_position`."""

    def __init__(
        self, packing: Packing, ids: np.ndarray, positions: np.ndarray, targets: np.ndarray | None = None
    ) -> None:
        self.packing, self.ids, self.positions, self.targets = packing, ids, positions, targets
        self.longest = int(positions.max(initial=-1)) + 1
        self.id_range, self.target_range = value_range(ids), (0, 0)

    @classmethod
    def pack(
        cls,
        packing: Packing,
        ids: np.ndarray,
        positions: np.ndarray | None = None,
        targets: np.ndarray | None = None,
        scored: np.ndarray | None = None,
    ) -> Tokens:
        """From `[batch, length]` arrays. Positions default to a row's place in its sentence.

        The loss counts the `targets` where `scored` is true; each of those must have a row.
        """
        if positions is None:
            begin, end = packing.bounds[:, 0], packing.bounds[:, 1]
            positions = np.arange(packing.rows) - np.repeat(begin, end - begin)
        else:
            positions = packing.select(positions)
        tokens = cls(packing, packing.select(ids), positions)
        if targets is not None and scored is not None:
            tokens.targets = packing.select(np.where(scored, targets, FILLER))
            tokens.target_range = value_range(targets[scored])
        return tokens

    def check(self, name: str, side: Side) -> None:
        """Refuses what would index past the side's tables."""
        assert side.embedding is not None
        check_ids(name, self.id_range, len(side.embedding.table.value))
        positions = side.embedding.positions
        if positions is not None and self.longest > (most := len(positions.value) - side.first_position):
            raise UserError(f"a {name} sentence has {self.longest} tokens, but the model has {most} positions")


class PackedBatch:
    """Not a tuple, so that code that walks a sample for tensors passes it by."""

    def __init__(self, source: Tokens | None, target: Tokens) -> None:
        self.source, self.target = source, target


def pack_batch(
    source: torch.Tensor | None, previous: torch.Tensor, target: torch.Tensor, padding_index: int
) -> PackedBatch | None:
    """Packs `[batch, length]` ids that share a padding id. None if a target is real where its input is padding."""
    if previous.shape != target.shape or (source is not None and len(source) != len(target)):
        raise ValueError("source, decoder input and target must hold the same sentences")
    inputs, outputs = previous.cpu().numpy(), target.cpu().numpy()
    real, scored = inputs != padding_index, outputs != padding_index
    if (scored > real).any():
        return None
    decoder = Tokens.pack(Packing.packed(real), inputs, targets=outputs, scored=scored)
    if source is None:
        return PackedBatch(None, decoder)
    ids = source.cpu().numpy()
    return PackedBatch(Tokens.pack(Packing.packed(ids != padding_index), ids), decoder)


def value_range(ids: np.ndarray) -> tuple[int, int]:
    return int(ids.min(initial=0)), int(ids.max(initial=0))


def check_ids(name: str, id_range: Sequence[int], vocabulary: int) -> None:
    for token in id_range:
        if not 0 <= token < vocabulary:
            raise UserError(
                f"{name} token id {token} is outside the vocabulary of {vocabulary}; "
                "the data was probably made with another dictionary"
            )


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
