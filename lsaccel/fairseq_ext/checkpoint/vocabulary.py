"""The record of the dictionaries, SentencePiece model and languages that a model was trained with.

docs/checkpoints.md describes the record; every format once released must stay readable.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask

from lsaccel.fairseq_ext.checkpoint.format import FORMAT, check_format
from lsaccel.languages import same_language

logger = logging.getLogger("lsaccel")

RECORD = "lsaccel_vocabulary"  # the record's key in a checkpoint
SENTENCEPIECE_FILES = ("sentencepiece.model", "sentencepiece.bpe.model")

# fairseq pads a dictionary, and its tasks add a mask and language tags, after the entries that came from text.
_FILLER = re.compile(r"madeupword\d+|<mask>")
_ADDED = re.compile(rf"{_FILLER.pattern}|\[[\w-]+\]|__[\w:-]+__")


class Fingerprint(TypedDict):
    file: str
    size: int  # how many entries, from the first, the digest covers
    sha256: str


class DictionaryFingerprint(Fingerprint):
    side: str | None  # "source" or "target"; None where a task has a dictionary for each language
    language: str | None
    added: list[str]  # the entries after those


class Vocabulary(TypedDict):
    format: int
    languages: list[str] | None
    dictionaries: list[DictionaryFingerprint]
    sentencepiece: Fingerprint | None


class TaskDictionary(NamedTuple):
    side: str | None
    language: str | None
    file: str
    dictionary: Dictionary

    @property
    def symbols(self) -> list[str]:
        return self.dictionary.symbols[: len(self.dictionary)]


def read_vocabulary(checkpoint: Mapping[str, Any]) -> Vocabulary | None:
    """None for a checkpoint that stock fairseq or an earlier lsaccel saved."""
    check_format(checkpoint.get(RECORD), "vocabulary record", "Upgrade lsaccel.")
    return checkpoint.get(RECORD)


def describe(
    dictionaries: Sequence[TaskDictionary], languages: list[str] | None, sentencepiece: Path | None
) -> Vocabulary:
    fingerprints: list[DictionaryFingerprint] = []
    for each in dictionaries:
        symbols = each.symbols
        size = len(symbols)
        while size and _ADDED.fullmatch(str(symbols[size - 1])):
            size -= 1
        entries = _fingerprint(each.file, symbols[:size])
        fingerprints.append({**entries, "side": each.side, "language": each.language, "added": symbols[size:]})
    pieces = _pieces(sentencepiece)
    model = _fingerprint(os.path.abspath(str(sentencepiece)), pieces) if pieces else None
    return {"format": FORMAT, "languages": languages, "dictionaries": fingerprints, "sentencepiece": model}


def differences(
    saved: Vocabulary, dictionaries: Sequence[TaskDictionary], languages: list[str] | None, sentencepiece: Path | None
) -> Iterator[str]:
    """Each way in which the given vocabulary is not the saved one, as the end of "the model was trained ..."."""
    for old, new in matching(saved, dictionaries):
        symbols = new.symbols
        if not _begins_with(symbols, old):
            yield _other_file("dictionary", old, new.file, len(symbols))
        elif moved := _moved_tag(old["added"], symbols[old["size"] :]):
            yield f"with {moved[0]} after the entries of {old['file']}, where this run has {moved[1]} ({new.file})"
    model = saved["sentencepiece"]
    if model and (pieces := _pieces(sentencepiece)) and not _begins_with(pieces, model):
        yield _other_file("SentencePiece model", model, str(sentencepiece), len(pieces))
    if saved["languages"] and languages and not _same_languages(saved["languages"], languages):
        yield f"on {' to '.join(saved['languages'])}, but this run is {' to '.join(languages)}"


def same_vocabulary(first: Vocabulary, second: Vocabulary) -> bool:
    if first["languages"] and second["languages"] and not _same_languages(first["languages"], second["languages"]):
        return False
    pieces = {each["sentencepiece"]["sha256"] for each in (first, second) if each["sentencepiece"]}
    entries = [[(each["sha256"], each["added"]) for each in record["dictionaries"]] for record in (first, second)]
    return len(pieces) < 2 and entries[0] == entries[1]


def matching(
    saved: Vocabulary, dictionaries: Sequence[TaskDictionary]
) -> Iterator[tuple[DictionaryFingerprint, TaskDictionary]]:
    """Pairs each dictionary with the saved one whose place it takes."""
    for new in dictionaries:
        for old in saved["dictionaries"]:
            by_side = old["side"] and new.side
            if old["side"] == new.side if by_side else old["language"] in (None, new.language):
                yield old, new
                break


def table_size(fingerprint: DictionaryFingerprint) -> int:
    """The number of rows in the model's embedding table."""
    return fingerprint["size"] + len(fingerprint["added"])


def task_languages(task: FairseqTask) -> list[str] | None:
    if not isinstance(task, TranslationTask) or not (task.cfg.source_lang and task.cfg.target_lang):
        return None
    return [task.cfg.source_lang, task.cfg.target_lang]


def task_dictionaries(task: FairseqTask) -> list[TaskDictionary]:
    found: list[tuple[str | None, str | None, object]] = []
    if isinstance(by_language := getattr(task, "dicts", None), Mapping):
        found += [(None, language, dictionary) for language, dictionary in by_language.items()]
    else:
        for side, language in zip(("source", "target"), task_languages(task) or (None, None), strict=True):
            try:
                found.append((side, language, getattr(task, f"{side}_dictionary", None)))
            except NotImplementedError:
                continue
    return [
        TaskDictionary(side, language, _dictionary_file(task, language), dictionary)
        for side, language, dictionary in found
        if isinstance(dictionary, Dictionary)
    ]


def data_folder(task: FairseqTask) -> Path | None:
    data = getattr(getattr(task, "cfg", None), "data", None) or getattr(getattr(task, "args", None), "data", None)
    return Path(data.split(os.pathsep)[0]) if isinstance(data, str) else None


def find_sentencepiece(folder: Path | None, given: str | os.PathLike[str] | None = None) -> Path | None:
    """The model that the user named or, failing that, the one in a data folder."""
    candidates = [Path(given)] if given else [folder / name for name in SENTENCEPIECE_FILES] if folder else []
    return next((path for path in candidates if path.is_file()), None)


def _same_languages(first: Sequence[str], second: Sequence[str]) -> bool:
    return all(map(same_language, first, second))


def _dictionary_file(task: FairseqTask, language: str | None) -> str:
    """A dictionary does not remember its file, so this is for messages only."""
    folder = Path(os.path.abspath(data_folder(task) or ""))
    files = (folder / f"dict.{language}.txt", folder / "dict.txt")
    return str(next((file for file in files if file.is_file()), folder))


def _pieces(path: Path | None) -> list[tuple[str, float]]:
    if path is None:
        return []
    try:
        from sentencepiece import SentencePieceProcessor

        model = SentencePieceProcessor()
        model.load_from_serialized_proto(path.read_bytes())
    except (ImportError, OSError, RuntimeError, ValueError) as error:  # binarised data can be used without it
        logger.warning("cannot read %s as a SentencePiece model, so it is not recorded or checked (%s)", path, error)
        return []
    ids = list(range(len(model)))
    return list(zip(model.id_to_piece(ids), model.get_score(ids), strict=True))


def _fingerprint(file: str, entries: Sequence[object]) -> Fingerprint:
    return {"file": file, "size": len(entries), "sha256": hashlib.sha256(json.dumps(entries).encode()).hexdigest()}


def _begins_with(entries: Sequence[object], saved: Fingerprint) -> bool:
    return _fingerprint("", entries[: saved["size"]])["sha256"] == saved["sha256"]


def _moved_tag(old: Sequence[str], new: Sequence[str]) -> tuple[str, str] | None:
    return next(((a, b) for a, b in zip(old, new, strict=False) if a != b and not _FILLER.fullmatch(a)), None)


def _other_file(kind: str, old: Fingerprint, file: str, size: int) -> str:
    if os.path.abspath(file) == old["file"]:
        return f"with the {kind} {file}, which has been replaced by another since"
    return f"with the {kind} {old['file']}, but this run uses {file}, whose {size:,} entries are not the same"
