"""Hold a corpus on disk in chunks of clean pairs, so that it is parsed once and any worker can take any part."""

import itertools
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lsaccel.errors import UserError
from lsaccel.text.corpora import Corpus
from lsaccel.text.progress import remark

_CHUNK_PAIRS = 10_000
_CHUNK_CHARACTERS = 1_000_000


@dataclass
class Chunk:
    """Some consecutive pairs of a corpus."""

    path: Path
    first: int  # the number of pairs before it in the corpus
    size: int
    # For each pair, once a training corpus has been checked: its `Fault` or 0, and the bytes of each side.
    faults: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    lengths: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), np.uint16))

    def read(self) -> tuple[list[str], list[str]]:
        """The sources and the targets."""
        sources, targets = pickle.loads(self.path.read_bytes())
        return sources.split("\n"), targets.split("\n")

    def copies(self, weight: float) -> np.ndarray:
        """How often to take each pair so that, over the corpus, each counts `weight` times."""
        taken = np.ceil(np.arange(self.first, self.first + self.size + 1) * weight - 1e-6)
        return np.diff(taken).astype(np.int64)


@dataclass
class StoredCorpus:
    corpus: Corpus
    chunks: list[Chunk]


def store(corpus: Corpus, folder: Path) -> Iterator[Chunk]:
    """Read the corpus into a new folder under `folder`."""
    if corpus.text.table:
        remark(f"{corpus.text}: reading {corpus.text.table.description}")
    folder = Path(tempfile.mkdtemp(dir=folder))
    pairs, first = iter(corpus), 0
    while True:
        sources, targets, characters = [], [], 0
        for source, target in itertools.islice(pairs, _CHUNK_PAIRS):
            sources.append(source)
            targets.append(target)
            characters += len(source) + len(target)
            if characters > _CHUNK_CHARACTERS:
                break
        if not sources:
            break
        chunk = Chunk(folder / str(first), first, len(sources))
        chunk.path.write_bytes(pickle.dumps(("\n".join(sources), "\n".join(targets))))
        first += chunk.size
        yield chunk
    if first == 0:
        raise UserError(f"there are no sentences in {corpus.text}")
