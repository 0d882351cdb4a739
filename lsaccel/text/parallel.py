"""Find a parallel corpus by its prefix and stream its sentence pairs."""

import glob
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lsaccel.errors import UserError
from lsaccel.languages import closest
from lsaccel.text.delimited import DelimitedText
from lsaccel.text.reading import COMPRESSED_SUFFIXES, TOO_LONG, File, clean, read_lines
from lsaccel.text.records import JsonLines, Parquet
from lsaccel.text.tables import OtherLanguages, Pair, Reader, Table, plain_name
from lsaccel.text.tmx import TranslationMemory

_TABLE_SUFFIXES = (".tsv", "", ".csv", ".jsonl", ".json", ".parquet", ".tmx", ".zip", ".txt.zip")


class NoText(UserError):
    """No file has the prefix."""


class OneSide(UserError):
    """Only one of the two languages has a file with the prefix."""


@dataclass(frozen=True)
class ParallelText:
    """Two aligned files, or one table. Iterating reads it afresh and yields clean pairs."""

    files: tuple[File, ...]
    languages: Pair
    columns: Pair | None = None
    encoding: str | None = None
    skip_long: bool = False

    @classmethod
    def find(
        cls,
        prefix: Path,
        source_lang: str,
        target_lang: str,
        *,
        columns: Pair | None = None,
        encoding: str | None = None,
        skip_long: bool = False,
    ) -> "ParallelText":
        languages = (source_lang, target_lang)
        return cls(_find_files(prefix, languages), languages, columns, encoding, skip_long)

    @cached_property
    def table(self) -> Reader | None:
        if len(self.files) == 2:
            return None
        return _reader(Table(self.files[0], self.languages, self.columns, self.encoding, self.skip_long))

    def __iter__(self) -> Iterator[Pair]:
        if self.table is not None:
            return iter(self.table)
        source, target = (read_lines(path, self.encoding, self.skip_long) for path in self.files)
        return align(source, target, (str(self.files[0]), str(self.files[1])))

    def __str__(self) -> str:
        return " and ".join(map(str, self.files))


def align(sources: Iterable[str], targets: Iterable[str], names: Pair) -> Iterator[Pair]:
    """Pair two files' lines, up to the last sentence. Their counts must agree, with or without blank lines there."""
    last_source, last_target, blanks, even = 0, 0, 0, True
    for number, (source, target) in enumerate(itertools.zip_longest(map(clean, sources), map(clean, targets)), 1):
        even = source is not None and target is not None
        if source:
            last_source = number
        if target:
            last_target = number
        if not source and not target:
            blanks += 1
        elif even:
            if blanks:
                yield from itertools.repeat(("", ""), blanks)
                blanks = 0
            yield source, target
    if not even and last_source != last_target:
        raise UserError(
            f"{names[0]} has {last_source} lines but {names[1]} has {last_target}. "
            "Each line of one must be the translation of the same line of the other"
        )


def _reader(table: Table) -> Reader:
    """By the file's suffix or, for text, by the form of its first line."""
    if table.suffix == ".parquet":
        return Parquet(table)
    if table.suffix == ".tmx":
        return TranslationMemory(table)
    first = next((line.strip() for _, line in table.filled_lines() if line != TOO_LONG), "")
    if first.startswith(("<?xml", "<tmx")):
        return TranslationMemory(table)
    named_json = table.suffix in (".jsonl", ".ndjson", ".json") and first != ""
    is_json = "\t" not in first and (named_json or re.match(r'\{\s*"[^"]*"\s*:', first))
    return JsonLines(table) if is_json or (named_json and first.startswith("{")) else DelimitedText(table)


def _find_files(prefix: Path, languages: Pair) -> tuple[File, ...]:
    """`PREFIX.<source>` with `PREFIX.<target>`; failing that a table; failing that other spellings of the two."""
    source, target = (_find_file(f"{prefix}.{language}") for language in languages)
    if not source and not target:
        for suffix in _TABLE_SUFFIXES:
            if table := _find_file(f"{prefix}{suffix}"):
                if stem := _prefix_of_side(prefix, languages):
                    raise UserError(f"{prefix} is one side of a pair of files. Give their prefix, {stem}")
                return _find_members(table, languages) if table.suffix.lower() == ".zip" else (table,)
    source, target = source or _find_side(prefix, languages[0]), target or _find_side(prefix, languages[1])
    if source and target and source != target:
        return source, target
    if source or target:
        raise OneSide(f"found {source or target} but not its other side, {prefix}.{languages[bool(source)]}")
    raise NoText(
        f"found neither {prefix}.{languages[0]} with {prefix}.{languages[1]}, nor {prefix}.tsv, .csv, .jsonl, "
        ".parquet, .tmx or .zip"
    )


def _find_members(archive: Path, languages: Pair) -> tuple[File, ...]:
    """The two sides in a zip file, as OPUS has them beside a README and a licence, or else its one table."""
    try:
        opened = zipfile.ZipFile(archive)
        for name in opened.namelist():
            opened.open(name).close()
    except zipfile.BadZipFile as error:
        raise UserError(f"{archive} is damaged or cut short: {error}") from None
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise UserError(f"{archive} cannot be read ({error}). Unpack it first") from None
    members = [zipfile.Path(opened, name) for name in opened.namelist()]
    members = [member for member in members if member.is_file() and not member.name.startswith(".")]
    endings = [plain_name(member).suffix[1:] for member in members]
    source, target = (closest(language, endings) for language in languages)
    if source is not None and target is not None and source != target:
        return members[source], members[target]
    tables = [member for member, end in zip(members, endings, strict=True) if f".{end}" in _TABLE_SUFFIXES]
    if len(tables) == 1:
        return (tables[0],)
    raise OtherLanguages(
        f"{archive} does not hold one file for each of {' and '.join(languages)}, or one table, but "
        f"{', '.join(member.name for member in members[:10]) or 'nothing'}. Unpack it, and give the prefix of a corpus"
    )


def _find_file(name: str) -> Path | None:
    candidates = (Path(name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next((path for path in candidates if path.is_file()), None)


def _find_side(prefix: Path, language: str) -> Path | None:
    endings = {name[len(str(prefix)) + 1 :].partition(".")[0] for name in glob.glob(f"{glob.escape(str(prefix))}.*")}
    spellings = sorted(ending for ending in endings if _find_file(f"{prefix}.{ending}"))
    index = closest(language, spellings)
    return None if index is None else _find_file(f"{prefix}.{spellings[index]}")


def _prefix_of_side(path: Path, languages: Pair) -> str | None:
    """The prefix, if `path` is `PREFIX.<language>`, plain or compressed, and both languages' files exist."""
    name = path.with_name(plain_name(path).name)
    if name.suffix[1:] not in languages:
        return None
    stem = str(name.with_suffix(""))
    return stem if all(_find_file(f"{stem}.{language}") for language in languages) else None
