"""Write fairseq's memory-mapped data set format as a stream, and read it.

fairseq's own builder keeps every sentence's length and offset in Python lists, and imports torch.

    NAME.bin   the token ids of all sentences, end to end
    NAME.idx   magic, version (u64), id type (u8), sentences (u64), each length (i32), each byte offset (i64)
"""

import itertools
import shutil
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lsaccel.errors import UserError

_HEADER = struct.Struct("<9sQBQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPE_CODES = {"<u2": 8, "<u4": 9}
_LARGEST_16_BIT_VOCABULARY = 65_499
_BLOCK_SENTENCES = 1 << 16


class DatasetWriter:
    """One language of one split. Call `add` for each batch of sentences, then `finish`."""

    def __init__(self, stem: Path, vocab_size: int) -> None:
        self.sentences = 0
        self.token_counts = np.zeros(vocab_size, np.int64)
        self._id_type = np.dtype("<u2" if vocab_size <= _LARGEST_16_BIT_VOCABULARY else "<u4")
        self._tokens, self._lengths, self._index = (Path(f"{stem}.{kind}") for kind in ("bin", "lengths", "idx"))

    def add(self, sentences: Sequence[Sequence[int]]) -> None:
        ids = np.fromiter(itertools.chain.from_iterable(sentences), self._id_type)
        self.add_joined(ids, np.fromiter(map(len, sentences), int))

    def add_joined(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Add sentences whose ids lie end to end."""
        with open(self._tokens, "ab") as token_file, open(self._lengths, "ab") as length_file:
            token_file.write(ids.astype(self._id_type).tobytes())
            length_file.write(lengths.astype("<i4").tobytes())
        self.sentences += len(lengths)
        self.token_counts += np.bincount(ids, minlength=len(self.token_counts))

    def finish(self, repeat: int = 1) -> None:
        """Write the index, for `repeat` copies of all that was added."""
        if repeat > 1:
            _repeat_file(self._tokens, repeat)
            _repeat_file(self._lengths, repeat)
            self.sentences *= repeat
            self.token_counts *= repeat
        with open(self._index, "wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, _TYPE_CODES[self._id_type.str], self.sentences))
            for lengths in self._length_blocks():
                index.write(lengths.tobytes())
            start = 0
            for lengths in self._length_blocks():
                ends = start + np.cumsum(lengths, dtype=np.int64)
                index.write(((ends - lengths) * self._id_type.itemsize).astype("<i8").tobytes())
                start = int(ends[-1])
        self._lengths.unlink()

    def _length_blocks(self) -> Iterator[np.ndarray]:
        with open(self._lengths, "rb") as stream:
            while block := stream.read(4 * _BLOCK_SENTENCES):
                yield np.frombuffer(block, "<i4")


def read_dataset(stem: Path) -> tuple[np.ndarray, np.ndarray]:
    """All token ids, mapped from the file, and where each sentence starts in them, followed by their end."""
    with open(f"{stem}.idx", "rb") as index:
        magic, _, code, sentences = _HEADER.unpack(index.read(_HEADER.size).ljust(_HEADER.size))
        id_type = next((name for name, known in _TYPE_CODES.items() if known == code), None)
        if magic != _MAGIC or id_type is None:
            raise UserError(f"{stem}.idx is not an index of token ids. Make the data with `lsaccel prepare`")
        lengths = np.fromfile(index, "<i4", sentences)
    return np.memmap(f"{stem}.bin", id_type, "r"), np.concatenate([[0], lengths.cumsum(dtype=np.int64)])


def _repeat_file(path: Path, times: int) -> None:
    original = path.rename(f"{path}.once")
    with open(path, "wb") as repeated, open(original, "rb") as once:
        for _ in range(times):
            once.seek(0)
            shutil.copyfileobj(once, repeated)
    original.unlink()
