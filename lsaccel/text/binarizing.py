"""Encode one split of one language pair into fairseq's binary files."""

import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lsaccel.errors import UserError
from lsaccel.text.binary import DatasetWriter
from lsaccel.text.chunks import Chunk, StoredCorpus
from lsaccel.text.cleaning import Fault, Rules
from lsaccel.text.pieces import EOS, UNK, Tokenizer
from lsaccel.text.progress import progress_bar, remark
from lsaccel.text.workers import map_in_workers

_FAIRSEQ_MAX_POSITIONS = 1024
_CACHED_BYTES = 40_000_000  # for each language in each worker
_ENTRY_BYTES = 150  # what Python needs for a word in the cache, beside its characters and ids
_END = -1


class BulkEncoder:
    """Encodes many sentences as `Tokenizer` does, but each distinct word only once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._by_word = tokenizer.splits_at_spaces()
        self._cache: dict[str, bytes] = {}
        self._cached_bytes = 0

    def encode(self, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of clean sentences end to end, each with its end mark, and each one's length."""
        if self._cached_bytes > _CACHED_BYTES:
            self._cache, self._cached_bytes = {}, 0
        self._cache["\n"] = array("i", [_END]).tobytes()
        if self._by_word:
            words = " \n ".join([*sentences, ""]).split(" ")
        else:
            words = [part for sentence in sentences for part in (sentence, "\n")]
        new = list(set(itertools.filterfalse(self._cache.__contains__, words)))
        for word, ids in zip(new, self.tokenizer.encode(new, threads=1), strict=True):
            self._cache[word] = array("i", ids).tobytes()
            self._cached_bytes += _ENTRY_BYTES + 2 * len(word) + 4 * len(ids)
        tokens = np.frombuffer(b"".join(map(self._cache.__getitem__, words)), np.intc)
        ends = tokens == _END
        return np.where(ends, EOS, tokens), np.diff(np.flatnonzero(ends), prepend=-1)


class _Encoded(NamedTuple):
    sides: list[tuple[np.ndarray, np.ndarray]]  # ids and lengths
    copies: np.ndarray  # how often each of those pairs is stored
    empty: int
    too_long: int


def binarize(
    label: str,
    stored: Sequence[StoredCorpus],
    tokenizers: Sequence[Tokenizer],
    writers: Sequence[DatasetWriter],
    rules: Rules | None,
    workers: int,
) -> None:
    """`rules` are for training data. Without them every pair is kept."""
    limit = rules.max_length if rules else _FAIRSEQ_MAX_POSITIONS - 1
    encode = functools.partial(_encode, encoders=list(map(BulkEncoder, tokenizers)), rules=rules, limit=limit)
    jobs = [(chunk, one.corpus.weight) for one in stored for chunk in one.chunks]
    empty, too_long = 0, 0
    with progress_bar(f"encoding {label}", "pairs", sum(chunk.size for chunk, _ in jobs)) as bar:
        for (chunk, _), encoded in zip(jobs, map_in_workers(encode, jobs, workers), strict=True):
            for copy in range(encoded.copies.max(initial=0)):
                chosen = encoded.copies > copy
                for writer, (ids, lengths) in zip(writers, encoded.sides, strict=True):
                    writer.add_joined(ids[chosen.repeat(lengths)], lengths[chosen])
            empty, too_long = empty + encoded.empty, too_long + encoded.too_long
            chunk.path.unlink()
            bar.update(chunk.size)
    if rules and writers[0].sentences == 0:
        raise nothing_left(stored, rules)
    report = f"{label}: {writers[0].sentences:,} pairs"
    if any(one.corpus.weight != 1 for one in stored):
        report += " after weighting"
    if empty or too_long:
        action = "dropped" if rules else "kept"
        report += f"; {action} {empty:,} with an empty side and {too_long:,} longer than {limit:,} pieces"
    if too_long and not rules:
        report += ", for which fairseq needs --skip-invalid-size-inputs-valid-test or more positions"
    rates = map(_unknown_rate, writers, stored[0].corpus.languages)
    remark(f"{report}; unknown pieces: {', '.join(rates)}")


def nothing_left(stored: Sequence[StoredCorpus], rules: Rules) -> UserError:
    texts = ", ".join(str(one.corpus.text) for one in stored)
    cleaned = ", or is dropped by --clean" if rules.clean else ""
    return UserError(f"every pair in {texts} has an empty side or is longer than {rules.max_length} pieces{cleaned}")


def _encode(job: tuple[Chunk, float], encoders: list[BulkEncoder], rules: Rules | None, limit: int) -> _Encoded:
    chunk, weight = job
    sides, copies = chunk.read(), chunk.copies(weight)
    empty, too_long = 0, 0
    if rules:  # drop what cannot fit without encoding it
        longest = limit * max(encoder.tokenizer.longest_piece for encoder in encoders)
        kept = rules.keeps(chunk)
        fits = np.max([list(map(len, side)) for side in sides], 0) <= longest
        empty = np.count_nonzero(chunk.faults == Fault.EMPTY)
        too_long = np.count_nonzero((chunk.faults == Fault.TOO_LONG) | (kept & ~fits))
        copies = copies[kept & fits]
        sides = tuple(list(itertools.compress(side, (kept & fits).tolist())) for side in sides)
    encoded = [encoder.encode(side) for encoder, side in zip(encoders, sides, strict=True)]
    pieces = np.array([lengths - 1 for _, lengths in encoded])
    is_empty = (pieces == 0).any(0)
    is_too_long = (pieces > limit).any(0) & ~is_empty
    if rules:
        copies[is_empty | is_too_long] = 0
    return _Encoded(encoded, copies, int(empty + is_empty.sum()), int(too_long + is_too_long.sum()))


def _unknown_rate(writer: DatasetWriter, language: str) -> str:
    unknown, pieces = int(writer.token_counts[UNK]), int(writer.token_counts.sum()) - writer.sentences
    return f"{language} {100 * unknown / pieces:.3g}% ({unknown:,} of {pieces:,})" if unknown else f"{language} 0%"
