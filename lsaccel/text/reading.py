"""Stream the lines of a text file, plain or compressed."""

import codecs
import contextlib
import functools
import gzip
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lsaccel.errors import UserError

File = Path | zipfile.Path

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
LONGEST_LINE = 4_000_000  # characters; a long novel has three million
# What `skip_long` gives for a line above the limit. No decoded text holds a lone surrogate.
TOO_LONG = "\ud800"

_HEAD_BYTES = 1 << 16
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CONTAINERS = {b"PK\x03\x04": "a zip archive or an Office document", b"PAR1\x15": "a Parquet file"}
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f]")
_RUN_OF_MARKS = re.compile(r"([^\w\s]{64})")

# zstd's second signature starts the frame that pzstd puts first.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd", b"P*M\x18": "zstd"}


def read_lines(path: File, encoding: str | None = None, skip_long: bool = False) -> Iterator[str]:
    """Every line of a file, blank ones too, without its line ending. `encoding` is for a file that is not Unicode."""
    with open_bytes(path) as stream:
        yield from _lines(stream, str(path), encoding, skip_long)


def stream_lines(stream: IO[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """Like `read_lines`, for an open file or pipe, which stays open. A typed line is yielded at once."""
    with _buffered(io.FileIO(stream.fileno(), closefd=False)) as own, _decompressed(own, name) as plain:
        yield from _lines(plain, name, encoding, skip_long=False)


@contextlib.contextmanager
def open_bytes(path: File) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed."""
    with _buffered(path.open("rb")) as stream, _decompressed(stream, str(path)) as plain:
        yield plain


def clean(line: str) -> str:
    """A sentence in NFC, with one plain space for each run of white space and control characters."""
    if line.isprintable() and "  " not in line:  # as nearly all are, and several times faster
        line = line.strip()
    else:
        line = " ".join(_CONTROL_CHARACTERS.sub(" ", line).split())
    if line.isascii():
        return line
    if len(line) < 1000:
        return unicodedata.normalize("NFC", line)
    # Composing a run of combining marks takes time in its length squared, so a freak run is taken in parts.
    return "".join(unicodedata.normalize("NFC", part) for part in _RUN_OF_MARKS.split(line))


def _buffered(stream: Any) -> io.BufferedReader:
    return io.BufferedReader(stream, _HEAD_BYTES)


def _decompressor(stream: io.BufferedReader, compression: str) -> Any:
    """Python's own bz2 and lzma are not used, since they take a damaged second stream for the end of the file."""
    if compression == "gzip":
        return gzip.open(stream)
    import pyarrow
    import xz

    if compression == "xz":
        return pyarrow.PythonFile(xz.open(stream), "r")
    return pyarrow.CompressedInputStream(stream, compression)


@contextlib.contextmanager
def _decompressed(stream: io.BufferedReader, name: str) -> Iterator[io.BufferedReader]:
    try:
        compression = next((kind for start, kind in _COMPRESSIONS.items() if stream.peek().startswith(start)), None)
        if compression == "xz" and not stream.seekable():
            raise UserError(f"{name} is a pipe, and xz is read only from a file. Give the file, or pipe it from xzcat")
        yield _buffered(_decompressor(stream, compression)) if compression else stream
    except (UserError, ImportError, MemoryError):
        raise
    except Exception as error:  # each decompressor has its own
        raise UserError(f"{name} is damaged or cut short: {error}") from None


def _lines(stream: io.BufferedReader, name: str, given: str | None, skip_long: bool) -> Iterator[str]:
    import chardet

    head = stream.peek()
    for start, kind in _CONTAINERS.items():
        if head.startswith(start):
            raise UserError(f"{name} is {kind}. Give plain text, or text compressed with gzip, bzip2, xz or zstd")
    # Only Unicode's encodings are detected. The others look too alike.
    found = chardet.detect(head, include_encodings=["ascii", *_UNICODE], no_match_encoding=None, compat_names=False)
    encoding = codecs.lookup(given or "utf-8").name
    if found["encoding"] in _UNICODE and not (given and encoding in _UNICODE):
        encoding = str(found["encoding"])
    # A file has one kind of line ending, so that a stray CR cannot shift one side of a corpus against the other.
    opening = head.decode(encoding, "ignore")
    newline = "\r" if "\r" in opening and "\n" not in opening else "\n"
    text = io.TextIOWrapper(stream, encoding, newline=newline)
    number = 0
    try:
        for number, line in enumerate(iter(functools.partial(text.readline, LONGEST_LINE + 1), ""), start=1):
            if len(line) > LONGEST_LINE and not line.endswith(newline):
                if not skip_long:
                    raise UserError(
                        f"{name}, line {number} is longer than the limit of {LONGEST_LINE:,} characters. "
                        "Put one sentence on each line"
                    )
                while line and not line.endswith(newline):
                    line = text.readline(_HEAD_BYTES)
                yield TOO_LONG
            elif line != "\x1a":  # DOS tools end a file with Ctrl-Z
                yield line.rstrip("\r\n\x1a").lstrip("\ufeff")  # `cat` leaves byte-order marks inside
    except UnicodeDecodeError as error:
        number += 1 + error.object[: error.start].decode(encoding, "replace").count(newline)
        wrong = " ".join(f"0x{byte:02x}" for byte in error.object[error.start : error.end])
        raise UserError(
            f"{name}, line {number}: {wrong} is not valid {encoding.upper()}. Mend that line or, if the file has "
            "another encoding, name it: --encoding windows-1252 (for example)"
        ) from None
