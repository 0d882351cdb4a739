"""The batches of a cell: a few of fairseq's own, which stand for its whole epoch. Every system gets the same."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import Dictionary, LanguagePairDataset, data_utils

from lsaccel.bench.training.corpus import SIDES, stem_in
from lsaccel.bench.training.workload import Cell
from lsaccel.errors import UserError

_MAX_POSITIONS = 1024
_BATCH_SIZE_MULTIPLE = 8  # these two are fairseq's defaults
_CANDIDATES = 64


class Batches(NamedTuple):
    sentences: list[np.ndarray]  # each batch's indices in the corpus
    tokens: list[tuple[int, int]]  # each batch's source and target tokens, without padding
    mean_lengths: tuple[float, float]  # of the corpus's sentences

    @property
    def words(self) -> int:
        """Target tokens, as fairseq's `wps` counts them."""
        return sum(target for _, target in self.tokens)


def batches_for(cell: Cell) -> Batches:
    return _choose(cell.data, cell.max_tokens, cell.updates_per_pass * cell.update_freq * cell.world_size)


def representative(words: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced positions in an epoch that is sorted by length, whose mean size is nearest the epoch's."""
    offsets = np.linspace(0.25, 0.75, _CANDIDATES)[:, None]
    candidates = ((np.arange(count) + offsets) * len(words) / count).astype(int)
    return candidates[np.abs(words[candidates].mean(axis=1) - words.mean()).argmin()]


@functools.cache
def _choose(data: Path, max_tokens: int, count: int) -> Batches:
    dataset, order = _sorted_corpus(data)
    sizes = (dataset.src_sizes, dataset.tgt_sizes)
    order = order[np.maximum(*sizes)[order] <= min(max_tokens, _MAX_POSITIONS)]
    if not len(order):
        raise UserError(f"no sentence of the corpus fits in --max-tokens {max_tokens}")
    epoch = dataset.batch_by_size(order, max_tokens=max_tokens, required_batch_size_multiple=_BATCH_SIZE_MULTIPLE)
    words = np.add.reduceat(sizes[1][order], np.cumsum([0, *map(len, epoch[:-1])]), dtype=np.int64)
    chosen = [epoch[index] for index in np.random.default_rng(1).permutation(representative(words, count))]
    tokens = [(int(sizes[0][batch].sum()), int(sizes[1][batch].sum())) for batch in chosen]
    return Batches(chosen, tokens, (float(sizes[0].mean()), float(sizes[1].mean())))


@functools.cache
def _sorted_corpus(data: Path) -> tuple[Any, np.ndarray]:
    source, target = (data_utils.load_indexed_dataset(str(stem_in(data, side))) for side in SIDES)
    if source is None or target is None or len(source) != len(target):
        raise UserError("the corpus's .idx files are not two sides of one binarised fairseq data set")
    dataset = LanguagePairDataset(source, source.sizes, Dictionary(), target, target.sizes, Dictionary())
    with data_utils.numpy_seed(1):
        return dataset, dataset.ordered_indices()
