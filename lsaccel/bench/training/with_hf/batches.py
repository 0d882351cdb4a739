"""A cell's few batches, which stand for an epoch: in random order, or grouped by length as transformers does it."""

from __future__ import annotations

import numpy as np
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

from lsaccel.bench.training.with_hf.cells import GENERATION, SUMMARISATION, HfCell
from lsaccel.text.binary import read_dataset

PAD, END = 1, 2  # as in the binarised corpus
LONGEST = 1024
_GROUP = 50  # the batches that transformers sorts together
_DOCUMENT_SENTENCES, _SUMMARY_SENTENCES = (16, 64), 2  # about half of the documents are cut at `LONGEST`

Example = dict[str, list[int]]


def batches_for(cell: HfCell) -> list[list[Example]]:
    group, count = _group(cell), cell.timing.batches
    if not _is_grouped(cell):
        return group[:count]
    return [group[int((index + 0.5) * len(group) / count)] for index in range(count)]


def largest_batch(cell: HfCell) -> list[Example]:
    """The batch that decides the peak of memory, which a few typical ones would miss."""
    return max(_group(cell), key=_padded_size if _is_grouped(cell) else lambda batch: sum(count_tokens(batch)))


def count_tokens(batch: list[Example]) -> tuple[int, int]:
    """Source and target tokens, without padding."""
    return sum(len(example["input_ids"]) for example in batch), sum(len(example["labels"]) for example in batch)


def padding_share(batches: list[list[Example]]) -> float:
    return 1 - sum(sum(count_tokens(batch)) for batch in batches) / sum(map(_padded_size, batches))


def _padded_size(batch: list[Example]) -> int:
    return sum(len(batch) * max(len(example[side]) for example in batch) for side in batch[0])


def _is_grouped(cell: HfCell) -> bool:
    """Stock trains in its best order. The others take the sentences as they come."""
    return cell.system in ("stock", "compiled") and cell.task != GENERATION


def _group(cell: HfCell) -> list[list[Example]]:
    size, count = cell.sentences, max(_GROUP, cell.timing.batches)
    examples = _examples(cell, count * size)
    if _is_grouped(cell):
        lengths = [len(example["input_ids"]) for example in examples]
        order = get_length_grouped_indices(lengths, size, count, torch.Generator().manual_seed(1))
        examples = [examples[index] for index in order]
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def _examples(cell: HfCell, count: int) -> list[Example]:
    sides, generator = [read_dataset(stem) for stem in cell.stems], np.random.default_rng(1)

    def joined(side: int, first: int, sentences: int) -> list[int]:
        tokens, starts = sides[side]
        ids = tokens[starts[first] : starts[min(first + sentences, len(starts) - 1)]][:LONGEST]
        return (ids.astype(np.int64) % cell.shape.vocabulary).tolist()

    examples = []
    for first in generator.integers(len(sides[0][1]) - 1, size=count):
        sizes = (generator.integers(*_DOCUMENT_SENTENCES), _SUMMARY_SENTENCES) if cell.task == SUMMARISATION else (1, 1)
        source = joined(0, first, int(sizes[0]))
        examples.append({"input_ids": source, "labels": joined(1, first, sizes[1])})
    return examples
