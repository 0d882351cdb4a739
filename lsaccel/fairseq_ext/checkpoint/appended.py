"""Fitting a model and a dictionary to each other, when entries were appended to the dictionary after training."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from fairseq.data import BaseWrapperDataset, Dictionary

from lsaccel.fairseq_ext.checkpoint.format import State, has_more_rows
from lsaccel.fairseq_ext.checkpoint.vocabulary import TaskDictionary, Vocabulary, matching, table_size

logger = logging.getLogger("lsaccel")


def grow_tables(
    checkpoint: State, saved: Vocabulary, dictionaries: Sequence[TaskDictionary], model: torch.nn.Module
) -> None:
    """For training: gives the checkpoint's tables a row for each new entry, as `model` was initialised."""
    growth = {(size, len(new.dictionary)) for size, new in _appended(saved, dictionaries)}
    if not growth:
        return
    for size, new_size in sorted(growth):
        logger.info("the dictionary has grown from %d to %d entries: the new ones start untrained", size, new_size)
    fresh, extra = model.state_dict(), checkpoint["extra_state"]
    for weights in (checkpoint["model"], extra.get("ema") or {}, extra.get("ema_fp32_params") or {}):
        for name, old in weights.items():
            new = fresh.get(name)
            if isinstance(new, torch.Tensor) and has_more_rows(new.shape, old.shape) and (len(old), len(new)) in growth:
                weights[name] = torch.cat([old, new[len(old) :].to(old)])


def shorten_dictionaries(saved: Vocabulary, dictionaries: Sequence[TaskDictionary]) -> None:
    """For inference: drops the entries that the model has no rows for, which makes them unknown words."""
    for size, new in _appended(saved, dictionaries):
        dictionary = new.dictionary
        logger.warning("the model knows the first %d entries of %s: the rest count as unknown", size, new.file)
        del dictionary.symbols[size:], dictionary.count[size:]
        dictionary.indices = {symbol: index for index, symbol in enumerate(dictionary.symbols)}
        dictionary.lsaccel_shortened = True


def wrap_load_indexed_dataset(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    def load_indexed_dataset(path: str, dictionary: Dictionary | None = None, *args: Any, **kwargs: Any) -> Any:
        dataset = stock_load(path, dictionary, *args, **kwargs)
        shortened = dataset is not None and getattr(dictionary, "lsaccel_shortened", False)
        return _KnownIds(dataset, dictionary) if shortened else dataset

    return load_indexed_dataset


class _KnownIds(BaseWrapperDataset):
    def __init__(self, dataset: torch.utils.data.Dataset, dictionary: Dictionary) -> None:
        super().__init__(dataset)
        self._size, self._unknown = len(dictionary), dictionary.unk()

    def __getitem__(self, index: int) -> torch.Tensor:
        ids = self.dataset[index]
        return ids.masked_fill(ids >= self._size, self._unknown)


def _appended(saved: Vocabulary, dictionaries: Sequence[TaskDictionary]) -> Iterator[tuple[int, TaskDictionary]]:
    for old, new in matching(saved, dictionaries):
        # mBART keeps the mask last, and moves its row itself when languages are added before it.
        moves_mask = "<mask>" in old["added"] and new.symbols[-1] == "<mask>"
        if len(new.dictionary) > table_size(old) and not moves_mask:
            yield table_size(old), new
