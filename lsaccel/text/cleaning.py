"""Find the training pairs that would harm a model or flatter its scores, and report them."""

import enum
import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lsaccel.text.chunks import Chunk, StoredCorpus, store
from lsaccel.text.corpora import Corpus
from lsaccel.text.progress import progress_bar, remark
from lsaccel.text.reading import TOO_LONG
from lsaccel.text.workers import map_in_workers

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 60
# Added to both lengths of a ratio, since short sentences rightly differ by a large factor: `OK.`, `In Ordnung.`
_SLACK_BYTES = 10
_HASH_PARTS = 16


class Fault(enum.IntEnum):
    """A pair with several faults counts under the first."""

    EMPTY = 1
    TOO_LONG = 2
    LEAK = 3
    COPY = 4
    RATIO = 5
    DUPLICATE = 6


# Pairs with these faults are dropped only on request.
_REPORTED = {
    Fault.DUPLICATE: "duplicates",
    Fault.COPY: "untranslated copies",
    Fault.RATIO: "with an extreme length ratio",
    Fault.LEAK: "also in the validation or test set",
}


@dataclass(frozen=True)
class Rules:
    max_length: int = 250  # pieces
    max_ratio: float = 3.0
    clean: bool = False

    def keeps(self, chunk: Chunk) -> np.ndarray:
        return chunk.faults == 0 if self.clean else ~np.isin(chunk.faults, (Fault.EMPTY, Fault.TOO_LONG))


def held_out_hashes(stored: Sequence[StoredCorpus]) -> np.ndarray:
    """The sorted hashes of validation and test pairs, in both directions."""
    sides = (chunk.read() for one in stored for chunk in one.chunks)
    hashes = [_hashes(*order) for sources, targets in sides for order in ((sources, targets), (targets, sources))]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *hashes]))


def check(
    label: str, corpora: Sequence[Corpus], held_out: np.ndarray, rules: Rules, folder: Path, workers: int
) -> list[StoredCorpus]:
    """Store one direction's training corpora under `folder`, with the fault of each pair."""
    survey = functools.partial(_survey, held_out=held_out, max_length=rules.max_length)
    stored, hashed = [], []
    with progress_bar(f"checking {label}", "pairs") as bar:
        for corpus in corpora:
            chunks = []
            for chunk, hashes in map_in_workers(survey, store(corpus, folder), workers):
                chunks.append(chunk)
                hashed.append((corpus.weight, chunk, hashes))
                bar.update(chunk.size)
            _mark_ratios(chunks, rules.max_ratio)
            stored.append(StoredCorpus(corpus, chunks))
    hashed.sort(key=lambda entry: -entry[0])  # of equal pairs, the one with the most weight is kept
    _mark_duplicates([chunk for _, chunk, _ in hashed], [hashes for _, _, hashes in hashed])
    return stored


def report(label: str, stored: Sequence[StoredCorpus], rules: Rules) -> None:
    counts = sum(np.bincount(chunk.faults, minlength=len(Fault) + 1) for one in stored for chunk in one.chunks)
    assert isinstance(counts, np.ndarray)
    summary = f"{label}: read {counts.sum():,} pairs; {'dropped' if rules.clean else 'found'} "
    summary += ", ".join(f"{counts[fault]:,} {name}" for fault, name in _REPORTED.items())
    if not rules.clean and counts[list(_REPORTED)].any():
        summary += ". They are kept; --clean drops them"
    remark(summary)
    for fault, name in _REPORTED.items():
        if counts[fault]:
            remark("\n    ".join([f"  {name}:", *_examples(stored, fault)]))
    if counts[Fault.LEAK] and not rules.clean:
        remark("warning: the model will be scored on pairs that it was trained on, unless you pass --clean")


def _hashes(sources: list[str], targets: list[str]) -> np.ndarray:
    """With 64 bits, two of 20 million pairs are mistaken for each other about once in 100,000 corpora."""
    return np.fromiter(map(hash, zip(sources, targets, strict=True)), np.int64, len(sources))


def _survey(chunk: Chunk, held_out: np.ndarray, max_length: int) -> tuple[Chunk, np.ndarray]:
    """Find the faults that a pair shows by itself."""
    sides = chunk.read()
    hashes = _hashes(*sides)
    lengths = np.array([[len(text.encode(errors="replace")) for text in side] for side in sides])
    # More words than `max_length` are too many pieces under any vocabulary.
    too_long = [
        [text == TOO_LONG or (len(text) > 2 * max_length and text.count(" ") >= max_length) for text in side]
        for side in sides
    ]
    conditions = {
        Fault.EMPTY: (lengths == 0).any(0),
        Fault.TOO_LONG: np.any(too_long, 0),
        Fault.LEAK: held_out.searchsorted(hashes, "right") > held_out.searchsorted(hashes, "left"),
        Fault.COPY: np.fromiter(map(operator.eq, *sides), bool),
    }
    chunk.faults = np.select(list(conditions.values()), list(conditions), 0).astype(np.uint8)
    chunk.lengths = lengths.clip(max=np.iinfo(np.uint16).max).astype(np.uint16)
    return chunk, hashes


def _mark_ratios(chunks: Sequence[Chunk], max_ratio: float) -> None:
    """Scripts differ in length, so a pair's ratio is judged against the usual one of its corpus."""
    sound = (chunk.lengths[:, chunk.faults == 0] for chunk in chunks)
    medians = [np.median(lengths[0] / lengths[1]) for lengths in sound if lengths.size]
    usual = float(np.median(medians)) if medians else 1.0
    scales = np.array([[max(1 / usual, 1)], [max(usual, 1)]])
    for chunk in chunks:
        lengths = chunk.lengths * scales + _SLACK_BYTES
        chunk.faults[(lengths.max(0) > max_ratio * lengths.min(0)) & (chunk.faults == 0)] = Fault.RATIO


def _mark_duplicates(chunks: Sequence[Chunk], hashes: Sequence[np.ndarray]) -> None:
    """Sorting takes several times the memory of what is sorted, so the hashes are taken a part at a time."""
    for part in range(_HASH_PARTS):
        places = [
            np.flatnonzero((own % _HASH_PARTS == part) & (chunk.faults == 0))
            for chunk, own in zip(chunks, hashes, strict=True)
        ]
        chosen = np.concatenate([own[place] for own, place in zip(hashes, places, strict=True)])
        repeated = np.ones(len(chosen), bool)
        repeated[np.unique(chosen, return_index=True)[1]] = False
        by_chunk = np.split(repeated, np.cumsum([len(place) for place in places[:-1]], dtype=int))
        for chunk, place, is_repeat in zip(chunks, places, by_chunk, strict=True):
            chunk.faults[place[is_repeat]] = Fault.DUPLICATE


def _examples(stored: Sequence[StoredCorpus], fault: Fault) -> list[str]:
    found = (
        (one.corpus.text.files[0], chunk, int(index))
        for one in stored
        for chunk in one.chunks
        for index in np.flatnonzero(chunk.faults == fault)
    )
    return [
        f"{path}, pair {chunk.first + index + 1}: " + " -> ".join(_shortened(side[index]) for side in chunk.read())
        for path, chunk, index in itertools.islice(found, _EXAMPLES)
    ]


def _shortened(sentence: str) -> str:
    return repr(sentence if len(sentence) <= _EXAMPLE_CHARACTERS else f"{sentence[:_EXAMPLE_CHARACTERS]}...")
