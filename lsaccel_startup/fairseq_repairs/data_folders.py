"""Prepared data: languages with a hyphen in their names, and files that were cut short."""

from __future__ import annotations

import functools
import os
import struct
from typing import Any

_INDEX_HEADER = struct.Struct("<9sQBQ")  # magic, version, id type, sentences
_MAGIC = b"MMIDIDX\0\0"


def repair() -> None:
    _infer_hyphenated_languages()
    _report_truncated_files()


def _infer_hyphenated_languages() -> None:
    """fairseq splits names at each hyphen, and so takes ``dict.zh-CN.txt`` for the pair zh and CN."""
    from fairseq.data import data_utils
    from fairseq.file_io import PathManager

    stock_infer = data_utils.infer_language_pair

    @functools.wraps(stock_infer)
    def infer_language_pair(path: str) -> Any:
        for name in PathManager.ls(path):
            pair, language = f"{name}..".split(".")[1:3]  # as in train.en-zh-CN.en.idx
            if pair.startswith(f"{language}-"):
                source, target = language, pair[len(language) + 1 :]
                if all(PathManager.exists(os.path.join(path, f"dict.{side}.txt")) for side in (source, target)):
                    return [source, target]
        return stock_infer(path)

    data_utils.infer_language_pair = infer_language_pair


def _report_truncated_files() -> None:
    """fairseq would fail inside NumPy, and for a .bin only when a batch first reaches the missing part."""
    from fairseq.data import indexed_dataset

    stock_make_dataset = indexed_dataset.make_dataset

    @functools.wraps(stock_make_dataset)
    def make_dataset(path: str, impl: str, *args: Any, **options: Any) -> Any:
        if impl in ("mmap", None) and os.path.isfile(f"{path}.idx") and os.path.isfile(f"{path}.bin"):
            _check_sizes(path, indexed_dataset._code_to_dtype)
        return stock_make_dataset(path, impl, *args, **options)

    indexed_dataset.make_dataset = make_dataset


def _check_sizes(stem: str, id_types: dict[int, Any]) -> None:
    with open(f"{stem}.idx", "rb") as index:
        header = index.read(_INDEX_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            return  # another format, which fairseq names itself
        _require_size(f"{stem}.idx", _INDEX_HEADER.size)
        _, _, id_type, sentences = _INDEX_HEADER.unpack(header)
        # Each sentence has a length of four bytes, and after all of those an offset of eight.
        _require_size(f"{stem}.idx", _INDEX_HEADER.size + 12 * sentences)
        if sentences and id_type in id_types:
            index.seek(_INDEX_HEADER.size + 4 * (sentences - 1))
            (last_length,) = struct.unpack("<i", index.read(4))
            index.seek(_INDEX_HEADER.size + 12 * sentences - 8)
            (last_offset,) = struct.unpack("<q", index.read(8))
            _require_size(f"{stem}.bin", last_offset + last_length * id_types[id_type]().itemsize)


def _require_size(path: str, needed: int) -> None:
    if (size := os.path.getsize(path)) < needed:
        from lsaccel.errors import UserError  # only now: a plain fairseq run never imports lsaccel

        raise UserError(f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Copy or prepare it again")
