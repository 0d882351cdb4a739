"""A batch of sentences packed on the host, and its place on the device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from lsaccel.ops.attention import Spans

FILLER = -1  # the id, position and target of a row past the last token

# Each side's vectors, and their int32 values for one row. `cross` holds the rows of the other side.
_FIELDS = {"ids": 1, "positions": 1, "targets": 1, "keys": 2, "queries": 2, "cross": 2}
_ROW_WORDS = sum(_FIELDS.values())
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


class PackedBatch:
    """Not a tuple, so that code that walks a sample for tensors passes it by."""

    def __init__(self, source: PackedSide | None, target: PackedSide, target_range: tuple[int, int]) -> None:
        self.source, self.target, self.target_range = source, target, target_range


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
    """One side of a batch on the device."""

    ids: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor
    keys: torch.Tensor
    queries: torch.Tensor
    cross: torch.Tensor

    @property
    def spans(self) -> Spans:
        return Spans(self.keys, self.queries)


class DeviceBatch:
    """Room for a batch at fixed addresses, filled by one copy. `limits` are source and target rows."""

    def __init__(self, device: torch.device, limits: tuple[int, int]) -> None:
        self.limits = limits
        self._words = torch.empty(_SEED_WORDS + _ROW_WORDS * sum(limits), dtype=torch.int32, device=device)
        self.seed = self._words[:2].view(torch.int64)

    def load(self, batch: PackedBatch, first_positions: tuple[int, int], seed: int) -> None:
        # PyTorch's pinned allocator keeps a block out of use until the copy from it is done.
        staged = torch.empty(len(self._words), dtype=torch.int32, pin_memory=self._words.is_cuda)
        words = staged.numpy()
        words[:2].view(np.int64)[0] = seed
        for index, side in enumerate((batch.source, batch.target)):
            for name, start, width in self._layout(index):
                values = getattr(side, name, None)
                if values is not None:
                    field = words[start : start + width * self.limits[index]]
                    field[: values.size] = values + first_positions[index] if name == "positions" else values.ravel()
                    field[values.size :] = FILLER if width == 1 else 0
        self._words.copy_(staged, non_blocking=True)

    def rows(self, index: int, count: int) -> Rows:
        """The first `count` rows of the source (0) or the target (1)."""
        fields = [(self._words[start : start + width * count], width) for _, start, width in self._layout(index)]
        return Rows(*(field if width == 1 else field.view(count, width) for field, width in fields))

    def _layout(self, index: int) -> list[tuple[str, int, int]]:
        layout, start = [], _SEED_WORDS + _ROW_WORDS * sum(self.limits[:index])
        for name, width in _FIELDS.items():
            layout.append((name, start, width))
            start += width * self.limits[index]
        return layout
