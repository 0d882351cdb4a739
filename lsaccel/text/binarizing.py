"""Encode one split of one language pair into fairseq's binary files."""

import functools
import itertools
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
    encode = functools.partial(_encode, tokenizers=tokenizers, rules=rules, limit=limit)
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


def _encode(job: tuple[Chunk, float], tokenizers: Sequence[Tokenizer], rules: Rules | None, limit: int) -> _Encoded:
    chunk, weight = job
    sides, copies = list(chunk.read()), chunk.copies(weight)
    empty, too_long = 0, 0
    if rules:  # drop what cannot fit without encoding it
        longest = limit * max(tokenizer.longest_piece for tokenizer in tokenizers)
        kept = rules.keeps(chunk)
        fits = np.max([list(map(len, side)) for side in sides], 0) <= longest
        empty = int(np.count_nonzero(chunk.faults == Fault.EMPTY))
        too_long = int(np.count_nonzero((chunk.faults == Fault.TOO_LONG) | (kept & ~fits)))
        copies = copies[kept & fits]
        sides = [list(itertools.compress(side, (kept & fits).tolist())) for side in sides]
    encoded = [_joined(tokenizer.encode(side, threads=1)) for tokenizer, side in zip(tokenizers, sides, strict=True)]
    pieces = np.array([lengths - 1 for _, lengths in encoded])
    is_empty = (pieces == 0).any(0)
    is_too_long = (pieces > limit).any(0) & ~is_empty
    if rules:
        copies[is_empty | is_too_long] = 0
    return _Encoded(encoded, copies, int(empty + is_empty.sum()), int(too_long + is_too_long.sum()))


def _joined(sentences: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids end to end, each sentence's with its end mark, and each sentence's length."""
    for ids in sentences:
        ids.append(EOS)
    return np.fromiter(itertools.chain.from_iterable(sentences), np.int32), np.fromiter(map(len, sentences), int)


def _unknown_rate(writer: DatasetWriter, language: str) -> str:
    unknown, pieces = int(writer.token_counts[UNK]), int(writer.token_counts.sum()) - writer.sentences
    return f"{language} {100 * unknown / pieces:.3g}% ({unknown:,} of {pieces:,})" if unknown else f"{language} 0%"
