"""Stream the lines of a text file, however it was compressed, encoded and line-ended."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lsaccel.errors import UserError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_BLOCK_BYTES = 1 << 16
_LONGEST_FIRST_LINE = 1 << 20
_DECOMPRESSORS = ((rb"\x1f\x8b", gzip.open), (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open), (rb"\xfd7zXZ", lzma.open))
_OTHER_CONTAINERS = ((b"PK\x03\x04", "a zip archive or an Office document"), (b"\x28\xb5\x2f\xfd", "a zstd archive"))
# UTF-32 comes first because its little-endian byte-order mark begins with UTF-16's.
_WIDE_ENCODINGS = {"utf-32-le": 4, "utf-32-be": 4, "utf-16-le": 2, "utf-16-be": 2}
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f]")


def read_lines(path: Path) -> Iterator[str]:
    """Every line of a file, blank ones too, without its line ending."""
    with open(path, "rb") as stream:
        yield from stream_lines(stream, str(path))


def stream_lines(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Like `read_lines`, for an open file or pipe. A line is yielded as soon as it has arrived."""
    count = 0
    try:
        for line in _split(_decode(_decompress(stream, name))):
            count += 1
            yield line.lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
    except UnicodeDecodeError as error:
        found = " ".join(f"0x{byte:02x}" for byte in error.object[error.start : error.end])
        raise UserError(
            f"{name}, line {count + 1}: {found} is not valid {error.encoding.upper()}. Mend that line or, if the file "
            "has another encoding, convert it: iconv -f WINDOWS-1252 -t UTF-8 (for example)"
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name} is damaged or cut short after line {count}: {error}") from None


def clean(line: str) -> str:
    """A sentence with one plain space for each run of white space, line separators and control characters."""
    return " ".join(_CONTROL_CHARACTERS.sub(" ", line).split())


def _decompress(stream: io.BufferedReader, name: str) -> Any:
    head = stream.peek(_BLOCK_BYTES)
    for signature, kind in _OTHER_CONTAINERS:
        if head.startswith(signature):
            raise UserError(f"{name} is {kind}. Give plain text, or text compressed with gzip, bzip2 or xz")
    for signature, decompressor in _DECOMPRESSORS:
        if re.match(signature, head):
            return decompressor(stream)
    return stream


def _detect_encoding(head: bytes) -> str:
    for encoding in _WIDE_ENCODINGS:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    # With no mark, a wide encoding shows as a zero byte in every line ending, which a stray NUL does not reach.
    if head.count(0) < max(1, head.count(b"\n")):
        return "utf-8"

    def ascii_bytes(encoding: str) -> int:
        return _WIDE_ENCODINGS[encoding] * len(re.findall("[\t-~]", head.decode(encoding, errors="ignore")))

    return max(_WIDE_ENCODINGS, key=ascii_bytes)


def _decode(stream: Any) -> Iterator[str]:
    encoding = _detect_encoding(stream.peek(_BLOCK_BYTES))
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        while block := stream.read1(_BLOCK_BYTES):
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        yield error.object[: error.start].decode(encoding)  # so that the lines before the fault are counted
        raise


def _split(blocks: Iterator[str]) -> Iterator[str]:
    """Split at line feeds alone, so that a stray CR or U+2028 cannot shift one side of a corpus against the other.

    Only a file with no line feeds at all, as old Macs wrote them, is split at carriage returns.
    """
    ending, rest = "", ""
    for block in blocks:
        rest += block
        if not ending and "\n" in rest:
            ending = "\n"
        elif not ending and "\r" in rest and len(rest) > _LONGEST_FIRST_LINE:
            ending = "\r"
        if ending:
            *lines, rest = rest.split(ending)
            yield from (line.rstrip("\r") for line in lines)
    if not ending:
        *lines, rest = rest.split("\r")
        yield from lines
    if rest.strip("\ufeff\x1a"):  # DOS tools end a file with Ctrl-Z
        yield rest.rstrip("\r")
