"""A batch of sentences as rows on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lsaccel.blocks.model import Side
from lsaccel.engine.batch.packing import Packing
from lsaccel.errors import UserError

FILLER = -1  # the id, position and target of a row that holds no token
SOURCE, TARGET = 0, 1  # also the places of the encoder and the decoder in a `Model`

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


class Features(NamedTuple):
    """What a side without an embedding starts from, or a source that is already encoded."""

    packing: Packing
    rows: torch.Tensor  # [packing.rows, width]


class PackedBatch:
    """Not a tuple, so that code that walks a sample for tensors passes it by."""

    def __init__(self, source: Tokens | Features | None, target: Tokens) -> None:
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
