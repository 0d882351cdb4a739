"""A batch of sentences packed on the host, and its place on the device."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import numpy as np
import torch

from lsaccel.ops.attention import are_long

FILLER = -1  # the id, position and target of a row past the last token
SOURCE, TARGET = 0, 1

_FIELD_WORDS = (1, 1, 1, 2, 2, 2)  # the int32 values that one row has in each field of `Rows`
_ROW_WORDS = sum(_FIELD_WORDS)
_SEED_WORDS = 4


def capacity_for(tokens: int) -> int:
    """Rounds up by at most 3% (or 31 rows), to a size that graphs can be keyed by."""
    step = max(32, (1 << (max(tokens, 1) - 1).bit_length()) // 64)
    return max(-(-tokens // step), 1) * step


class PackedSide:
    """The real tokens of one side's sentences, in order."""

    def __init__(self, padded: np.ndarray, real: np.ndarray, causal: bool) -> None:
        self.ids = padded[real]
        self.tokens = len(self.ids)
        self.lengths = real.sum(axis=1)
        self.longest = int(self.lengths.max(initial=0))
        self.typical = int(self.lengths @ self.lengths) / max(self.tokens, 1)  # the mean token's sentence length
        self.id_range = (int(self.ids.min(initial=0)), int(self.ids.max(initial=0)))
        ends = self.lengths.cumsum(dtype=np.int32)
        self.bounds = np.stack([ends - self.lengths.astype(np.int32), ends], axis=1)
        self.keys = self.queries = self.bounds.repeat(self.lengths, axis=0)
        row = np.arange(self.tokens, dtype=np.int32)
        self.positions = row - self.keys[:, 0]
        if causal:
            self.queries = self.keys.copy()
            self.keys[:, 1], self.queries[:, 0] = row + 1, row
        self.cross: np.ndarray | None = None
        self.targets: np.ndarray | None = None


class Shape(NamedTuple):
    """All that one side's launches depend on."""

    rows: int
    long: bool  # as in `Spans`, for self-attention
    long_cross: bool = False


class PackedBatch:
    """Not a tuple, so that code that walks a sample for tensors passes it by."""

    def __init__(self, source: PackedSide | None, target: PackedSide, target_range: tuple[int, int]) -> None:
        self.source, self.target, self.target_range = source, target, target_range

    def shapes(self) -> dict[int, Shape]:
        """Of each side that the batch has, in the order of the forward pass."""
        source, target = self.source, self.target
        shape = Shape(capacity_for(target.tokens), are_long(target.typical, target.typical, causal=True))
        if source is None:
            return {TARGET: shape}
        return {
            SOURCE: Shape(capacity_for(source.tokens), are_long(source.typical, source.typical)),
            TARGET: shape._replace(long_cross=are_long(target.typical, source.typical)),
        }


def pack_batch(
    source: torch.Tensor | None, previous: torch.Tensor, target: torch.Tensor, padding_index: int
) -> PackedBatch | None:
    """Packs `[batch, length]` ids. None if a target is real where the decoder's input is padding."""
    if previous.shape != target.shape or (source is not None and len(source) != len(target)):
        raise ValueError("source, decoder input and target must hold the same sentences")
    inputs, outputs = previous.cpu().numpy(), target.cpu().numpy()
    real, scored = inputs != padding_index, outputs != padding_index
    if (scored > real).any():
        return None
    decoder = PackedSide(inputs, real, causal=True)
    decoder.targets = np.where(scored, outputs, FILLER)[real]
    encoder = None
    if source is not None:
        ids = source.cpu().numpy()
        encoder = PackedSide(ids, ids != padding_index, causal=False)
        encoder.cross = decoder.bounds.repeat(encoder.lengths, axis=0)
        decoder.cross = encoder.bounds.repeat(decoder.lengths, axis=0)
    return PackedBatch(encoder, decoder, (int(outputs.min(initial=0)), int(outputs.max(initial=0))))


class Rows(NamedTuple):
    """One side of a batch. `keys` and `queries` are spans within it, and `cross` spans of the other side."""

    ids: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor
    keys: torch.Tensor
    queries: torch.Tensor
    cross: torch.Tensor


class DeviceBatch:
    """Room for a batch at fixed addresses, filled by one copy. `limits` are source and target rows."""

    def __init__(self, device: torch.device, limits: tuple[int, int]) -> None:
        self.limits = limits
        size = _SEED_WORDS + _ROW_WORDS * sum(limits)
        self._words = torch.empty(size, dtype=torch.int32, device=device)
        self.seed = self._words[:2].view(torch.int64)
        self._stages = collections.deque[_Stage]()

    def load(self, batch: PackedBatch, first_positions: tuple[int, int], seed: int) -> None:
        stage = self._free_stage()
        stage.seed[0] = seed
        for side, rows, first in zip((batch.source, batch.target), stage.sides, first_positions, strict=True):
            if side is None:
                continue
            count = side.tokens
            for name, field in zip(Rows._fields, rows, strict=True):
                if (values := getattr(side, name)) is not None:
                    field[:count], field[count:] = values, FILLER if field.ndim == 1 else 0
            rows.positions[:count] += first
        self._words.copy_(stage.words, non_blocking=True)
        if stage.copied is not None:
            stage.copied.record(torch.cuda.current_stream(self._words.device))

    def rows(self, index: int, count: int) -> Rows:
        """The first `count` rows of `SOURCE` or `TARGET`."""
        return self._rows_in(self._words, index, count)

    def _rows_in(self, words: Any, index: int, count: int) -> Rows:
        fields, start = [], _SEED_WORDS + _ROW_WORDS * sum(self.limits[:index])
        for width in _FIELD_WORDS:
            field = words[start : start + width * count]
            fields.append(field if width == 1 else field.reshape(count, width))
            start += width * self.limits[index]
        return Rows(*fields)

    def _free_stage(self) -> _Stage:
        """The oldest host buffer if the GPU has read it, or else a new one."""
        stages, on_gpu = self._stages, self._words.is_cuda
        if stages and (stages[0].copied is None or stages[0].copied.query()):
            stages.rotate(-1)
        else:
            words = torch.empty(len(self._words), dtype=torch.int32, pin_memory=on_gpu)
            array = words.numpy()
            sides = [self._rows_in(array, index, limit) for index, limit in enumerate(self.limits)]
            stages.append(_Stage(words, array[:2].view(np.int64), sides, torch.cuda.Event() if on_gpu else None))
        return stages[-1]


class _Stage(NamedTuple):
    words: torch.Tensor
    seed: np.ndarray
    sides: list[Rows]
    copied: torch.cuda.Event | None
