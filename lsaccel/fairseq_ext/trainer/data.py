"""Stock's batches, in stock's order, made and delivered fast enough for a fused step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.data import LanguagePairDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.data.iterators import CountingIterator, EpochBatchIterator

from lsaccel.errors import UserError

_MOST_PIPED_BYTES = 1 << 18


def speed_up(batches: Any) -> Any:
    """Changes how an epoch iterator collates, unless it has started, and returns it."""
    fresh = type(batches) is EpochBatchIterator and batches._cur_epoch_itr is batches._next_epoch_itr is None
    if fresh and not isinstance(batches.collate_fn, _Collate):
        dataset = batches.dataset
        if _holds_plain_pairs(dataset) and batches.collate_fn == dataset.collater:
            _check_whole(dataset.src)
            _check_whole(dataset.tgt)
            batches.dataset = _WholeBatches.__new__(_WholeBatches)
            batches.dataset.__dict__ = dataset.__dict__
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
    if isinstance(batches.dataset, _WholeBatches) and not batches.num_workers and hasattr(source, "_sampler_iter"):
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
            return {key: _piped(value) for key, value in sample.items()}
        return sample


def _piped(value: Any) -> Any:
    if type(value) is dict:
        return {key: _piped(each) for key, each in value.items()}
    small_ids = type(value) is torch.Tensor and value.dtype is torch.int64 and value.nbytes <= _MOST_PIPED_BYTES
    return _ByValue(value) if small_ids else value


class _ByValue:
    """Arrives from a loader process as a tensor. A tensor itself would cost a shared-memory file and a connection."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _holds_plain_pairs(dataset: Any) -> bool:
    if type(dataset) is not LanguagePairDataset:
        return False
    edits = (dataset.append_eos_to_target, dataset.append_bos, dataset.remove_eos_from_source)
    extras = (dataset.align_dataset, dataset.constraints, dataset.src_lang_id, dataset.tgt_lang_id)
    mapped = type(dataset.src) is MMapIndexedDataset and type(dataset.tgt) is MMapIndexedDataset
    return mapped and dataset.input_feeding and not any(edits) and all(extra is None for extra in extras)


def _check_whole(sentences: Any) -> None:
    """Batches are read with clipped indices, which would hide a truncated file."""
    index = sentences._index
    needed = index._pointers[-1:] + index.sizes[-1:] * np.dtype(index.dtype).itemsize  # sentences lie in order
    if (needed > len(sentences._bin_buffer)).any():
        raise UserError(f"{sentences._path}.bin is shorter than its index says. Binarise the data again.")


class _WholeBatches(LanguagePairDataset):
    """Reads a batch from the memory-mapped files in a few array operations, rather than sentence by sentence."""

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Any]:
        if not len(indices):
            return {}
        ids, padding = np.asarray(indices, dtype=np.int64), self.src_dict.pad()
        source, _, _ = self._padded(self.src, ids, self.left_pad_source)
        # PyTorch's own sort, so that sentences of one length come in the order that stock gives them.
        lengths, order = torch.from_numpy((source != padding).sum(axis=1, dtype=np.int64)).sort(descending=True)
        rows = order.numpy()
        ids, source = ids[rows], source[rows]
        target, places, outside = self._padded(self.tgt, ids, self.left_pad_target)
        previous = np.empty_like(target)
        previous[:, 1:] = target[:, :-1]
        np.copyto(previous, self.eos, where=places == 0)
        previous[outside] = padding
        return {
            "id": torch.from_numpy(ids),
            "nsentences": len(ids),
            "ntokens": int(np.count_nonzero(target != padding)),
            "net_input": {
                "src_tokens": torch.from_numpy(source),
                "src_lengths": lengths,
                "prev_output_tokens": torch.from_numpy(previous),
            },
            "target": torch.from_numpy(target),
        }

    def _padded(self, sentences: Any, ids: np.ndarray, on_left: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`[batch, length]` tokens, each one's place in its sentence, and whether that place is outside it."""
        index = sentences._index
        tokens = np.frombuffer(sentences._bin_buffer, dtype=index.dtype)
        sizes, starts = index.sizes[ids, None], index._pointers[ids, None] // tokens.itemsize
        width = -(-int(sizes.max()) // self.pad_to_multiple) * self.pad_to_multiple
        places = np.arange(-width, 0) + sizes if on_left else np.arange(width)
        outside = places < 0 if on_left else places >= sizes
        padded = tokens.take(starts + places, mode="clip").astype(np.int64)
        padded[outside] = self.src_dict.pad()
        return padded, places, outside
