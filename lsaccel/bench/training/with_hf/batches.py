"""A cell's few batches, which stand for an epoch: in random order, or grouped by length as transformers does it."""

from __future__ import annotations

import numpy as np
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

from lsaccel.bench.training.with_hf.cells import SUMMARISATION, TRANSLATION, HfCell
from lsaccel.text.binary import read_dataset

PAD, END = 1, 2  # as in the binarised corpus
LONGEST = 1024
_GROUP = 50  # the batches that transformers sorts together
_DOCUMENT_SENTENCES, _SUMMARY_SENTENCES = (16, 64), 2  # about half of the documents are cut at `LONGEST`

Example = dict[str, list[int]]


def batches_for(cell: HfCell) -> list[list[Example]]:
    """Stock gets its best order, grouped by length, for training. The others take the sentences as they come."""
    count, size = cell.timing.batches, cell.sentences
    if cell.system not in ("stock", "compiled") or cell.task not in (TRANSLATION, SUMMARISATION):
        examples = _examples(cell, count * size)
        return [examples[start : start + size] for start in range(0, len(examples), size)]
    examples = _examples(cell, _GROUP * size)
    lengths = [len(example["input_ids"]) for example in examples]
    order = get_length_grouped_indices(lengths, size, _GROUP, torch.Generator().manual_seed(1))
    starts = ((np.arange(count) + 0.5) * _GROUP / count).astype(int) * size
    return [[examples[index] for index in order[start : start + size]] for start in starts]


def count_tokens(batch: list[Example]) -> tuple[int, int]:
    """Source and target tokens, without padding."""
    return sum(len(example["input_ids"]) for example in batch), sum(len(example["labels"]) for example in batch)


def padding_share(batches: list[list[Example]]) -> float:
    padded = sum(len(batch) * max(len(each[side]) for each in batch) for batch in batches for side in batch[0])
    return 1 - sum(sum(count_tokens(batch)) for batch in batches) / padded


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
