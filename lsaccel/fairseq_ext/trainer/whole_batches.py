"""Reads a batch from memory-mapped files in a few array operations, rather than sentence by sentence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq.data import (
    LanguagePairDataset,
    PrependTokenDataset,
    SampledMultiDataset,
)
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.data.multilingual.sampled_multi_dataset import CollateFormat

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.classes import altered, patched
from lsaccel.ops.contract import ceil_div

Batch = dict[str, Any]


class WholeBatches:
    """A data set from which PyTorch's loader takes finished batches."""

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return self._read(np.asarray(indices, dtype=np.int64)) if len(indices) else {}

    def _read(self, indices: np.ndarray) -> Batch:
        raise NotImplementedError


class _Pairs(WholeBatches, LanguagePairDataset):
    def _read(self, indices: np.ndarray) -> Batch:
        return _collate([self], np.zeros_like(indices), indices)


class _SampledPairs(WholeBatches, SampledMultiDataset):
    def _read(self, indices: np.ndarray) -> Batch:
        corpora = np.searchsorted(self.cumulated_sizes, indices, side="right")
        return _collate(self.datasets, corpora, self._cur_indices[indices].astype(np.int64))


def with_whole_batches(dataset: Any) -> WholeBatches | None:
    """The same data set, sharing all its state, if stock's batches of it can be made this way."""
    sampled = type(dataset) is SampledMultiDataset
    if sampled and not (dataset.shared_collater and dataset.collate_format is CollateFormat.single):
        return None
    corpora = dataset.datasets if sampled else [dataset]
    if not all(map(_holds_plain_pairs, corpora)) or any(map(_has_own_reading, (dataset, *corpora))):
        return None
    for pairs in corpora:
        _check_whole(_file_of(pairs.src).mapped)
        _check_whole(_file_of(pairs.tgt).mapped)
    reader: WholeBatches = object.__new__(_SampledPairs if sampled else _Pairs)
    reader.__dict__ = dataset.__dict__
    return reader


class _File(NamedTuple):
    mapped: Any
    tag: int | None  # the token that is put before each sentence, such as a language's


def _file_of(sentences: Any) -> _File:
    tagged = type(sentences) is PrependTokenDataset
    return _File(sentences.dataset, sentences.token) if tagged else _File(sentences, None)


def _holds_plain_pairs(dataset: Any) -> bool:
    if type(dataset) is not LanguagePairDataset:
        return False
    edits = (dataset.append_eos_to_target, dataset.append_bos, dataset.remove_eos_from_source)
    extras = (dataset.align_dataset, dataset.constraints, dataset.src_lang_id, dataset.tgt_lang_id)
    mapped = all(type(_file_of(side).mapped) is MMapIndexedDataset for side in (dataset.src, dataset.tgt))
    return mapped and dataset.input_feeding and not any(edits) and all(extra is None for extra in extras)


def _has_own_reading(dataset: Any) -> bool:
    """Whether the user has replaced any of the code that makes a batch."""
    reason = altered(dataset, ["__getitem__", "collater"], type(dataset))
    for kind in (MMapIndexedDataset, MMapIndexedDataset.Index, PrependTokenDataset):
        reason = reason or patched(kind, ["__getitem__"])
    if reason:
        paths.left_to_stock("making batches", "the time to read each sentence apart", reason)
    return bool(reason)


def _check_whole(sentences: Any) -> None:
    """Batches are read with clipped indices, which would hide a truncated file."""
    index = sentences._index
    needed = index._pointers[-1:] + index.sizes[-1:] * np.dtype(index.dtype).itemsize  # sentences lie in order
    if (needed > len(sentences._bin_buffer)).any():
        raise UserError(f"{sentences._path}.bin is shorter than its index says. Binarise the data again.")


def _collate(corpora: Sequence[Any], corpus_of: np.ndarray, ids: np.ndarray) -> Batch:
    """Sentence `ids[i]` of `corpora[corpus_of[i]]`, for each i. The first corpus says how to pad."""
    first, padding = corpora[0], corpora[0].src_dict.pad()
    source, _, _ = _padded([pairs.src for pairs in corpora], corpus_of, ids, first, first.left_pad_source)
    # PyTorch's own sort, so that sentences of one length come in the order that stock gives them.
    lengths, order = torch.from_numpy((source != padding).sum(axis=1, dtype=np.int64)).sort(descending=True)
    rows = order.numpy()
    corpus_of, ids, source = corpus_of[rows], ids[rows], source[rows]
    target, places, outside = _padded([pairs.tgt for pairs in corpora], corpus_of, ids, first, first.left_pad_target)
    previous = np.empty_like(target)
    previous[:, 1:] = target[:, :-1]
    np.copyto(previous, first.eos, where=places == 0)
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


def _padded(
    sides: Sequence[Any], corpus_of: np.ndarray, ids: np.ndarray, first: Any, on_left: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`[batch, length]` tokens, each one's place in its sentence, and whether that place is outside it."""
    members = [(sides[0], slice(None))] if len(sides) == 1 else [(sides[i], corpus_of == i) for i in set(corpus_of)]
    sizes = np.empty((len(ids), 1), dtype=np.int64)
    for sentences, rows in members:
        sizes[rows] = sentences.sizes[ids[rows], None]
    width = ceil_div(int(sizes.max()), first.pad_to_multiple) * first.pad_to_multiple
    places = np.arange(width) + (sizes - width if on_left else np.zeros_like(sizes))
    padded = np.empty_like(places)
    for sentences, rows in members:
        mapped, tag = _file_of(sentences)
        tokens = np.frombuffer(mapped._bin_buffer, dtype=mapped._index.dtype)
        starts = mapped._index._pointers[ids[rows], None] // tokens.itemsize - (tag is not None)
        found = tokens.take(starts + places[rows], mode="clip")
        padded[rows] = found if tag is None else np.where(places[rows] == 0, np.int64(tag), found)
    outside = places < 0 if on_left else places >= sizes
    padded[outside] = first.src_dict.pad()
    return padded, places, outside
