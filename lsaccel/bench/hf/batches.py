"""A cell's few batches, which stand for an epoch: in random order, or grouped by length as transformers does it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from lsaccel.bench.hf.jobs import JOBS, PAD, HfCell
from lsaccel.text.binary import read_dataset

LONGEST = 1024
_GROUP = 50  # the batches that transformers sorts together
_DOCUMENT_SENTENCES, _SUMMARY_SENTENCES = (16, 64), 2  # about half of the documents are cut at `LONGEST`

Example = dict[str, list[int]]


def batches_for(cell: HfCell) -> list[list[Example]]:
    """The largest of a group of batches, which decides the peak of memory, and then those that are timed."""
    size, count = cell.sentences, cell.timing.batches
    examples = _examples(cell, max(_GROUP, count) * size)
    if JOBS[cell.job].tuned and cell.system in ("stock", "compiled"):
        lengths = [len(example["input_ids"]) for example in examples]
        order = get_length_grouped_indices(lengths, size, len(examples) // size, torch.Generator().manual_seed(1))
        examples = [examples[index] for index in order]
    group = sorted((examples[start : start + size] for start in range(0, len(examples), size)), key=_padded_size)
    return [group[-1], *(group[int((index + 0.5) * len(group) / count)] for index in range(count))]


def count_tokens(batch: list[Example]) -> tuple[int, int]:
    """Source and target tokens, without padding."""
    return sum(len(example["input_ids"]) for example in batch), sum(len(example["labels"]) for example in batch)


class Collator:
    """Pads as users' collators do. For a model of speech, noise of a clip's size takes the place of each source."""

    def __init__(self, cell: HfCell) -> None:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "<pad>": PAD}, "<unk>"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
        self._pad = transformers.DataCollatorForSeq2Seq(tokenizer)
        self._clips = torch.randn(cell.sentences, cell.shape.settings.get("num_mel_bins", 0), cell.shape.frames)

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        batch = dict(self._pad(examples))
        return {"input_features": self._clips.clone(), "labels": batch["labels"]} if self._clips.numel() else batch


def _padded_size(batch: list[Example]) -> int:
    return sum(len(batch) * max(len(example[side]) for example in batch) for side in batch[0])


def _examples(cell: HfCell, count: int) -> list[Example]:
    sides, generator = [read_dataset(stem) for stem in cell.stems], np.random.default_rng(1)

    def joined(side: int, first: int, sentences: int) -> list[int]:
        tokens, starts = sides[side]
        ids = tokens[starts[first] : starts[min(first + sentences, len(starts) - 1)]][:LONGEST]
        return (ids.astype(np.int64) % cell.shape.vocabulary).tolist()

    examples = []
    for first in generator.integers(len(sides[0][1]) - 1, size=count):
        sizes = (generator.integers(*_DOCUMENT_SENTENCES), _SUMMARY_SENTENCES) if JOBS[cell.job].documents else (1, 1)
        examples.append({"input_ids": joined(0, first, int(sizes[0])), "labels": joined(1, first, sizes[1])})
    return examples
