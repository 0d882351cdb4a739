"""Stream the lines of a text file, however it was compressed, encoded and line-ended."""

import codecs
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from lsaccel.errors import UserError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
LONGEST_LINE = 4_000_000  # characters; a long novel has three million
# What `skip_long` gives for a line above the limit. No decoded text holds a lone surrogate.
TOO_LONG = "\ud800"

_BLOCK_BYTES = 1 << 16
_PIPE_HEAD_BYTES = 1 << 10
_UNICODE = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_CONTAINERS = {b"PK\x03\x04": "a zip archive or an Office document", b"PAR1\x15": "a Parquet file"}
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f]")
_RUN_OF_MARKS = re.compile(r"([^\w\s]{64})")
_LINE_EDGES = re.compile("(?<![^\n])\ufeff+|(?<!\r)\r+(?=\n)")  # `cat` leaves byte-order marks inside


def read_lines(path: Path, encoding: str | None = None, skip_long: bool = False) -> Iterator[str]:
    """Every line of a file, blank ones too, without its line ending. `encoding` is for a file that is not Unicode."""

    def blocks() -> Iterator[list[str]]:
        with open(path, "rb") as stream:
            yield from _line_blocks(stream, str(path), encoding, skip_long)

    return itertools.chain.from_iterable(blocks())


def stream_lines(stream: IO[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """Like `read_lines`, for an open file or pipe. A typed line is yielded at once."""
    return itertools.chain.from_iterable(_line_blocks(stream, name, encoding, skip_long=False))


def clean(line: str) -> str:
    """A sentence in NFC, with one plain space for each run of white space and control characters."""
    line = " ".join(_CONTROL_CHARACTERS.sub(" ", line).split())
    if line.isascii():
        return line
    if len(line) < 1000:
        return unicodedata.normalize("NFC", line)
    # Composing a run of combining marks takes time in its length squared, so a freak run is taken in parts.
    return "".join(unicodedata.normalize("NFC", part) for part in _RUN_OF_MARKS.split(line))


def _line_blocks(stream: IO[bytes], name: str, encoding: str | None, skip_long: bool) -> Iterator[list[str]]:
    """Lines come in lists, so that no Python code runs for each one."""
    count = 0
    try:
        for lines in _split(_with_line_feeds(_decode(stream, name, encoding))):
            if lines[0] == TOO_LONG and not skip_long:
                raise UserError(
                    f"{name}, line {count + 1} is longer than the limit of {LONGEST_LINE:,} characters. "
                    "Put one sentence on each line"
                )
            count += len(lines)
            yield lines
    except UnicodeDecodeError as error:
        found = " ".join(f"0x{byte:02x}" for byte in error.object[error.start : error.end])
        raise UserError(
            f"{name}, line {count + 1}: {found} is not valid {error.encoding.upper()}. Mend that line or, if the file "
            "has another encoding, name it: --encoding windows-1252 (for example)"
        ) from None


def _decompress(stream: IO[bytes], name: str) -> Iterator[bytes]:
    from xopen import xopen

    # xopen goes by a file's content only if it has no name, and a browser may unpack a download without renaming it.
    with open(stream.fileno(), "rb", closefd=False) as nameless:
        try:
            plain = cast(io.BufferedIOBase, xopen(nameless, "rb", threads=0))
            yield plain.read(_BLOCK_BYTES if nameless.seekable() else _PIPE_HEAD_BYTES)
            while block := plain.read1(_BLOCK_BYTES):  # whatever has arrived: a pipe's writer may wait for answers
                yield block
        except Exception as error:  # each decompressor has its own
            raise UserError(f"{name} is damaged or cut short: {error}") from None


def _choose_encoding(head: bytes, given: str | None) -> str:
    """A Unicode encoding if the file shows one. Others look too alike to be guessed."""
    from charset_normalizer import from_bytes

    if given and codecs.lookup(given).name.startswith("utf"):
        return given
    match = from_bytes(_whole_characters(head), cp_isolation=_UNICODE, threshold=1, preemptive_behaviour=False).best()
    # Plain ASCII fits any encoding, and most bytes pass for UTF-16, whose line endings have a zero.
    if match and (match.bom or (not head.isascii() if match.encoding == "utf_8" else 0 in head)):
        return match.encoding
    return given or "utf-8"


def _whole_characters(head: bytes) -> bytes:
    """The start of a file, cut where it splits no character of UTF-8, UTF-16 or UTF-32."""
    if len(head) not in (_BLOCK_BYTES, _PIPE_HEAD_BYTES):
        return head
    cuts = range(len(head) - 4, 0, -4)
    return head[: next((cut for cut in cuts if not re.match(rb"(?s)[\x80-\xbf]|.?[\xdc-\xdf]", head[cut:])), None)]


def _decode(stream: IO[bytes], name: str, given: str | None) -> Iterator[str]:
    if stream.isatty():
        blocks: Iterable[bytes] = stream
        encoding = given or "utf-8"
    else:
        rest = _decompress(stream, name)
        head = next(rest)
        for signature, kind in _CONTAINERS.items():
            if head.startswith(signature):
                raise UserError(f"{name} is {kind}. Give plain text, or text compressed with gzip, bzip2, xz or zstd")
        blocks, encoding = itertools.chain([head], rest), _choose_encoding(head, given)
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        yield from map(decoder.decode, blocks)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        yield error.object[: error.start].decode(encoding, "replace")  # so that the lines before it are counted
        raise UnicodeDecodeError(codecs.lookup(encoding).name, *error.args[1:]) from None


def _with_line_feeds(blocks: Iterator[str]) -> Iterator[str]:
    """Lines end at line feeds alone, so that a stray CR or U+2028 cannot shift one side of a corpus against the other.

    Only in a file that starts with no line feeds at all, as old Macs wrote them, do they end at carriage returns.
    """
    start = ""
    for block in blocks:
        start += block
        if "\n" in block or len(start) > LONGEST_LINE:
            break
    old_mac = "\r" in start and "\n" not in start
    first = (start[at : at + _BLOCK_BYTES] for at in range(0, len(start), _BLOCK_BYTES))
    for block in itertools.chain(first, blocks):
        yield block.replace("\r", "\n") if old_mac else block


def _split(blocks: Iterator[str]) -> Iterator[list[str]]:
    """A line above the limit is reported when it passes the limit, and the rest of it is not kept."""
    unfinished: list[str] = []
    length = 0
    for block in blocks:
        end_of_line, newline, others = block.partition("\n")
        if length <= LONGEST_LINE:
            unfinished.append(end_of_line)
            length += len(end_of_line)
            if length > LONGEST_LINE:
                unfinished = []
                yield [TOO_LONG]
        if newline:
            whole, newline, rest = others.rpartition("\n")
            text = ("".join(unfinished) + "\n" if length <= LONGEST_LINE else "") + whole + newline
            unfinished, length = [rest], len(rest)
            if "\r" in text or "\ufeff" in text:
                text = _LINE_EDGES.sub("", text)
            if text:
                yield text[:-1].split("\n")
    if last := "".join(unfinished).strip("\ufeff\x1a"):  # DOS tools end a file with Ctrl-Z
        yield [last.rstrip("\r")]
