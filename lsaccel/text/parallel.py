"""Find a parallel corpus by its prefix and stream its sentence pairs."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lsaccel.errors import UserError
from lsaccel.text.reading import COMPRESSED_SUFFIXES, clean, read_lines

Pair = tuple[str, str]

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class ParallelText:
    """Two aligned files, or one table of two columns. Iterating reads it afresh and yields clean pairs."""

    files: tuple[Path, ...]
    languages: Pair

    @classmethod
    def find(cls, prefix: Path, source_lang: str, target_lang: str) -> "ParallelText":
        """`PREFIX.<source>` with `PREFIX.<target>`; failing that, the table `PREFIX.tsv` or `PREFIX` itself."""
        languages = (source_lang, target_lang)
        source, target = (_find_file(f"{prefix}.{language}") for language in languages)
        if source and target:
            return cls((source, target), languages)
        if source or target:
            missing = target_lang if source else source_lang
            raise UserError(f"found {source or target} but not its other side, {prefix}.{missing}")
        table = _find_file(f"{prefix}.tsv") or _find_file(str(prefix))
        if table is not None and (stem := _prefix_of_side(prefix, languages)):
            raise UserError(f"{prefix} is one side of a pair of files. Give their prefix, {stem}")
        if table is None:
            raise UserError(
                f"found neither {prefix}.{source_lang} with {prefix}.{target_lang}, nor {prefix}.tsv, "
                "plain or compressed"
            )
        return cls((table,), languages)

    def __iter__(self) -> Iterator[Pair]:
        if len(self.files) == 1:
            return _without_blank_end(_table_rows(self.files[0], self.languages))
        source, target = self.files
        return _without_blank_end(align(read_lines(source), read_lines(target), (str(source), str(target))))

    def __str__(self) -> str:
        return " and ".join(map(str, self.files))


def align(sources: Iterable[str], targets: Iterable[str], names: Pair) -> Iterator[Pair]:
    """Pair two files' lines. Their counts must agree, with or without the blank lines at their ends."""
    sentences, even = [0, 0], True
    for number, (source, target) in enumerate(itertools.zip_longest(sources, targets), start=1):
        pair = (clean(source or ""), clean(target or ""))
        sentences = [number if sentence else last for sentence, last in zip(pair, sentences, strict=True)]
        even = source is not None and target is not None
        if even:
            yield pair
    if not even and sentences[0] != sentences[1]:
        raise UserError(
            f"{names[0]} has {sentences[0]} lines but {names[1]} has {sentences[1]}. "
            "Each line of one must be the translation of the same line of the other"
        )


def _find_file(name: str) -> Path | None:
    candidates = (Path(name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next((path for path in candidates if path.is_file()), None)


def _prefix_of_side(path: Path, languages: Pair) -> str | None:
    """The prefix, if `path` is `PREFIX.<language>`, plain or compressed, and both languages' files exist."""
    name = Path(path)
    name = name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name
    if name.suffix[1:] not in languages:
        return None
    stem = str(name.with_suffix(""))
    return stem if all(_find_file(f"{stem}.{language}") for language in languages) else None


def _without_blank_end(pairs: Iterable[Pair]) -> Iterator[Pair]:
    blanks = 0
    for pair in pairs:
        if any(pair):
            yield from itertools.repeat(("", ""), blanks)
            yield pair
            blanks = 0
        else:
            blanks += 1


def _table_rows(path: Path, languages: Pair) -> Iterator[Pair]:
    quoted = _is_quoted(path)
    swapped, started = False, False
    for number, line in enumerate(read_lines(path), start=1):
        cells = [clean(_unquote(cell) if quoted else cell) for cell in line.split("\t")]
        if not any(cells):
            if started:
                yield "", ""
            continue
        if len(cells) < 2 or any(cells[2:]):
            raise UserError(
                f"{path}, line {number}: expected two columns with a tab between them "
                f"({languages[0]}, then {languages[1]}), but found {len(cells)}"
            )
        pair = (cells[0], cells[1])
        if not started:
            started = True
            if _is_header(pair, languages):
                continue
            if swapped := _is_header(pair[::-1], languages):
                continue
        yield pair[::-1] if swapped else pair


def _is_header(row: Pair, languages: Pair) -> bool:
    headers = (tuple(language.lower() for language in languages), ("source", "target"), ("src", "tgt"))
    return tuple(cell.lower() for cell in row) in headers


def _is_quoted(path: Path) -> bool:
    """Whether quotation marks are a spreadsheet's wrapping, not part of the sentences.

    They are if each one belongs to a wrapped cell, and either some are doubled or every cell is wrapped.
    """
    doubled, all_wrapped = False, True
    for line in read_lines(path):
        for cell in filter(clean, line.split("\t")):
            if '"' not in cell:
                all_wrapped = False
            elif _QUOTED_CELL.fullmatch(cell):
                doubled = doubled or '""' in cell[1:-1]
            else:
                return False
    return doubled or all_wrapped


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell
