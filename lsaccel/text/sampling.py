"""Choose the sentences that a vocabulary is learned from."""

import collections
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lsaccel.text.chunks import Chunk, StoredCorpus
from lsaccel.text.cleaning import Rules
from lsaccel.text.progress import progress_bar
from lsaccel.text.vocabulary import LONGEST_SENTENCE
from lsaccel.text.workers import map_in_workers

# SentencePiece holds all that it learns from in memory: up to 30 times its size, for text without spaces.
_SAMPLE_BYTES = 16_000_000
_BYTES_PER_PIECE = 1000  # a larger vocabulary needs more text
# Among many languages, each one's share of the sample goes with this power of its size: a temperature of 5.
_BALANCING_POWER = 0.2


def sample_sentences(
    stored: Sequence[StoredCorpus], rules: Rules, vocab_size: int, balanced: bool, workers: int
) -> list[str]:
    """An evenly spaced sample of the pairs that are kept, bounded in bytes, with every character of them in it."""
    sizes: collections.Counter[str] = collections.Counter()
    for one in stored:
        kept: Any = sum(chunk.lengths[:, rules.keeps(chunk)].sum(1, dtype=np.int64) for chunk in one.chunks)
        sizes.update(dict(zip(one.corpus.languages, kept * one.corpus.weight, strict=True)))
    rates = _rates(sizes, max(_SAMPLE_BYTES, _BYTES_PER_PIECE * vocab_size), _BALANCING_POWER if balanced else 1)
    jobs = [
        (chunk, [rates.get(language, 0) * one.corpus.weight for language in one.corpus.languages])
        for one in stored
        for chunk in one.chunks
    ]
    sample: list[str] = []
    characters: set[str] = set()
    with progress_bar("sampling train", "pairs", sum(chunk.size for chunk, _ in jobs)) as bar:
        results = map_in_workers(functools.partial(_sample, rules=rules), jobs, workers)
        for (chunk, _), (sentences, seen) in zip(jobs, results, strict=True):
            sample += sentences
            characters |= seen
            bar.update(chunk.size)
    for start in range(0, len(sample), 1000):
        characters -= _characters(sample[start : start + 1000])
    return sample + sorted(characters - {" "})


def _rates(sizes: Mapping[str, float], budget: int, power: float) -> dict[str, float]:
    """How often to take each sentence of each language. The largest language's are never repeated."""
    largest = max(sizes.values())
    shares = {language: largest * (size / largest) ** power for language, size in sizes.items() if size}
    return {
        language: share / sizes[language] * min(1, budget / sum(shares.values())) for language, share in shares.items()
    }


def _sample(job: tuple[Chunk, list[float]], rules: Rules) -> tuple[list[str], set[str]]:
    chunk, rates = job
    kept = rules.keeps(chunk)
    sentences, characters = [], set()
    for side, rate in zip(chunk.read(), rates, strict=True):
        copies = chunk.copies(rate) * kept
        for index in np.flatnonzero(copies):
            sentences += [side[index][:LONGEST_SENTENCE]] * copies[index]
        characters |= _characters(list(itertools.compress(side, kept.tolist())))
    return sentences, characters


def _characters(sentences: list[str]) -> set[str]:
    """NumPy does this several times faster than `set`."""
    present = np.zeros(sys.maxunicode + 1, bool)
    present[np.frombuffer("".join(sentences).encode("utf-32-le"), "<u4")] = True
    return set(map(chr, np.flatnonzero(present).tolist()))
