"""The container that `torch.load` reads: an uncompressed zip file with a record for each tensor's storage.

`torch.save` checksums and writes one record after another, and takes the GIL back for each. Here the records are laid
out in one buffer beforehand, so that tensors are copied straight into their places and a file takes a few large writes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_ALIGNMENT = 64  # as torch.save aligns records, for torch.load(mmap=True)
_ZIP64 = 45  # the version of the zip format that has 64-bit sizes
_SEE_ZIP64 = 0xFFFFFFFF  # stands for a size or an offset that is in the extra field
_FIRST_DAY = 33  # 1980-01-01: equal checkpoints give equal files
# Version, flags, compression, time, date, checksum, two sizes, and the lengths of the name and of the extra field.
_FIELDS = struct.Struct("<5H3L2H")
_LOCAL_EXTRA = struct.Struct("<2H2Q2sH")  # the two sizes, then the start of a field that pads


class Record(NamedTuple):
    """A file in the archive. The numbers are offsets in the archive."""

    name: bytes
    header: int
    start: int
    end: int


def lay_out(sizes: Iterable[tuple[str, int]], offset: int = 0) -> list[Record]:
    """Places records of the given names and sizes one after another."""
    records = []
    for short_name, size in sizes:
        name = f"archive/{short_name}".encode()
        start = offset + 4 + _FIELDS.size + len(name) + _LOCAL_EXTRA.size
        start += -start % _ALIGNMENT
        records.append(Record(name, offset, start, start + size))
        offset = start + size
    return records


def header(record: Record, checksum: int) -> bytes:
    """The bytes from `record.header` to `record.start`."""
    size = record.end - record.start
    extra = record.start - record.header - 4 - _FIELDS.size - len(record.name)
    padding = extra - _LOCAL_EXTRA.size
    sizes = _LOCAL_EXTRA.pack(1, 16, size, size, b"FB", padding)
    return b"PK\3\4" + _fields(record, checksum, extra) + record.name + sizes + bytes(padding)


def directory(records: Sequence[Record], checksums: Sequence[int]) -> bytes:
    """The bytes that follow the last record."""
    entries = []
    for record, checksum in zip(records, checksums, strict=True):
        size = record.end - record.start
        extra = struct.pack("<2H3Q", 1, 24, size, size, record.header)
        fields = _fields(record, checksum, len(extra)) + struct.pack("<10xL", _SEE_ZIP64)
        entries.append(b"PK\1\2" + struct.pack("<H", _ZIP64) + fields + record.name + extra)
    listing, start, count = b"".join(entries), records[-1].end, len(records)
    return (
        listing
        + struct.pack("<4sQ2H8x4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, count, count, len(listing), start)
        + struct.pack("<4s4xQL", b"PK\6\7", start + len(listing), 1)
        + struct.pack("<4s4x2H2L2x", b"PK\5\6", 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64)
    )


def _fields(record: Record, checksum: int, extra: int) -> bytes:
    return _FIELDS.pack(_ZIP64, 0, 0, 0, _FIRST_DAY, checksum, _SEE_ZIP64, _SEE_ZIP64, len(record.name), extra)
