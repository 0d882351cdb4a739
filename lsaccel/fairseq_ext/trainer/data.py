"""Stock's batches, in stock's order, made and delivered fast enough for a fused step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fairseq.data.iterators import CountingIterator, EpochBatchIterator

from lsaccel.engine.batch.piping import piped
from lsaccel.fairseq_ext.trainer.whole_batches import WholeBatches, with_whole_batches


def speed_up(batches: Any) -> Any:
    """Changes how an epoch iterator collates, unless it has started, and returns it."""
    fresh = type(batches) is EpochBatchIterator and batches._cur_epoch_itr is batches._next_epoch_itr is None
    if fresh and not isinstance(batches.collate_fn, _Collate):
        own_collater = batches.collate_fn == getattr(batches.dataset, "collater", None)
        dataset = with_whole_batches(batches.dataset) if own_collater else None
        if dataset is not None:
            batches.dataset = dataset
            if batches.num_workers <= 1:
                # Reading a batch now takes less of this process's time than receiving it through two threads would.
                batches.num_workers, batches.buffer_size, batches.persistent_workers = 0, 0, False
        batches.collate_fn = _Collate(batches.collate_fn)
    return batches


def look_ahead(batches: Any, count: int, prepare: Callable[[Any], Any]) -> None:
    """Fetches and prepares the epoch's next `count` batches, without counting them as consumed."""
    epoch: Any = getattr(batches, "_cur_epoch_itr", None)
    if type(epoch) is CountingIterator:
        if not isinstance(epoch._itr, _Ahead):
            epoch._itr = _Ahead(_without_loader(epoch._itr, batches))
        epoch._itr.fill(min(count, epoch.total - epoch.n), prepare)


def _without_loader(source: Any, batches: Any) -> Iterator[Any]:
    """The rest of an epoch. A loader with no workers would add only pinning, which a packed batch does not need."""
    if isinstance(batches.dataset, WholeBatches) and not batches.num_workers and hasattr(source, "_sampler_iter"):
        return map(batches.dataset.__getitems__, source._sampler_iter)
    return source


class _Ahead:
    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._ready: deque[Any] = deque()
        self._error: Exception | None = None

    def fill(self, count: int, prepare: Callable[[Any], Any]) -> None:
        try:
            while len(self._ready) < count and self._error is None:
                self._ready.append(prepare(next(self._source)))
        except Exception as error:  # it belongs to a later update; this one must still finish and be saved
            self._error = error

    def __next__(self) -> Any:
        if self._ready:
            return self._ready.popleft()
        if self._error is not None:
            raise self._error
        return next(self._source)


class _Collate:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, items: Any) -> Any:
        sample = items if isinstance(items, dict) else self._collate(items)
        if type(sample) is dict and torch.utils.data.get_worker_info() is not None:
            return {key: piped(value) for key, value in sample.items()}
        return sample
