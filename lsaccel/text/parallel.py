"""Find a parallel corpus by its prefix and stream its sentence pairs."""

import collections
import glob
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lsaccel.errors import UserError
from lsaccel.languages import closest
from lsaccel.text.reading import COMPRESSED_SUFFIXES, clean, read_lines
from lsaccel.text.tables import DelimitedText, JsonLines, Pair, Table

_TABLE_SUFFIXES = (".tsv", "", ".csv", ".jsonl", ".json")


@dataclass(frozen=True)
class ParallelText:
    """Two aligned files, or one table. Iterating reads it afresh and yields clean pairs."""

    files: tuple[Path, ...]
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
    def table(self) -> JsonLines | DelimitedText | None:
        if len(self.files) == 2:
            return None
        return Table(self.files[0], self.languages, self.columns, self.encoding, self.skip_long).open()

    def __iter__(self) -> Iterator[Pair]:
        if self.table is not None:
            return iter(self.table)
        source, target = (read_lines(path, self.encoding, self.skip_long) for path in self.files)
        return align(source, target, (str(self.files[0]), str(self.files[1])))

    def __str__(self) -> str:
        return " and ".join(map(str, self.files))


def align(sources: Iterable[str], targets: Iterable[str], names: Pair) -> Iterator[Pair]:
    """Pair two files' lines, up to the last sentence. Their counts must agree, with or without blank lines there."""
    lines = itertools.zip_longest(map(str.strip, sources), map(str.strip, targets))
    last_sentences, number, blanks, even = [0, 0], 0, 0, True
    for filled, run in itertools.groupby(lines, key=any):
        if not filled:  # a run of blank lines may be very long, so it is only counted
            ((count, last),) = collections.deque(enumerate(run, start=1), maxlen=1)
            number, blanks, even = number + count, blanks + count, None not in last
            continue
        for source, target in run:
            number += 1
            pair = (clean(source or ""), clean(target or ""))
            last_sentences = [number if pair[0] else last_sentences[0], number if pair[1] else last_sentences[1]]
            even = source is not None and target is not None
            if not any(pair):
                blanks += 1
            elif even:
                yield from itertools.repeat(("", ""), blanks)
                yield pair
                blanks = 0
    if not even and last_sentences[0] != last_sentences[1]:
        raise UserError(
            f"{names[0]} has {last_sentences[0]} lines but {names[1]} has {last_sentences[1]}. "
            "Each line of one must be the translation of the same line of the other"
        )


def _find_files(prefix: Path, languages: Pair) -> tuple[Path, ...]:
    """`PREFIX.<source>` with `PREFIX.<target>`; failing that a table; failing that other spellings of the two."""
    source, target = (_find_file(f"{prefix}.{language}") for language in languages)
    if not source and not target:
        for suffix in _TABLE_SUFFIXES:
            if table := _find_file(f"{prefix}{suffix}"):
                if stem := _prefix_of_side(prefix, languages):
                    raise UserError(f"{prefix} is one side of a pair of files. Give their prefix, {stem}")
                return (table,)
    source, target = source or _find_side(prefix, languages[0]), target or _find_side(prefix, languages[1])
    if source and target and source != target:
        return source, target
    if source or target:
        raise UserError(f"found {source or target} but not its other side, {prefix}.{languages[bool(source)]}")
    raise UserError(
        f"found neither {prefix}.{languages[0]} with {prefix}.{languages[1]}, nor {prefix}.tsv, .csv or .jsonl, "
        "plain or compressed"
    )


def _find_file(name: str) -> Path | None:
    candidates = (Path(name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next((path for path in candidates if path.is_file()), None)


def _find_side(prefix: Path, language: str) -> Path | None:
    endings = {name[len(str(prefix)) + 1 :].partition(".")[0] for name in glob.glob(f"{glob.escape(str(prefix))}.*")}
    spellings = sorted(endings)
    index = closest(language, spellings)
    return None if index is None else _find_file(f"{prefix}.{spellings[index]}")


def _prefix_of_side(path: Path, languages: Pair) -> str | None:
    """The prefix, if `path` is `PREFIX.<language>`, plain or compressed, and both languages' files exist."""
    name = path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path
    if name.suffix[1:] not in languages:
        return None
    stem = str(name.with_suffix(""))
    return stem if all(_find_file(f"{stem}.{language}") for language in languages) else None
