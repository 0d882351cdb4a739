"""What the readers of all files of pairs share: the file with the user's choices, and rows that state languages."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Protocol

from lsaccel.errors import UserError
from lsaccel.languages import closeness, parse_language
from lsaccel.text.progress import remark
from lsaccel.text.reading import COMPRESSED_SUFFIXES, File, read_lines

Pair = tuple[str, str]

SAMPLE_ROWS = 200  # what a reader looks at to find its columns


class Reader(Protocol):
    description: str  # which columns are read
    names_languages: bool  # whether the file itself says which language is where

    def __iter__(self) -> Iterator[Pair]: ...


@dataclass(frozen=True)
class Table:
    """A file of pairs. `names` are the columns that the user chose, by name or by number."""

    path: File
    languages: Pair
    names: Pair | None = None
    encoding: str | None = None
    skip_long: bool = False

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        lines, copies = itertools.tee(read_lines(self.path, self.encoding, self.skip_long))
        return itertools.compress(enumerate(lines, start=1), map(str.strip, copies))

    @property
    def suffix(self) -> str:
        return plain_name(self.path).suffix.lower()

    @property
    def follows_codes(self) -> bool:
        """Whether language codes in the rows decide the direction. Columns that the user chose are taken as given."""
        return self.names is None and all(map(parse_language, self.languages))

    def describe(self, places: Iterable[str], by_codes: bool) -> str:
        if by_codes:
            return f"{' and '.join(places)}, in the order that each row's language codes give"
        return " and ".join(f"{language} from {place}" for language, place in zip(self.languages, places, strict=True))

    def unmatched(self, where: str, labels: Iterable[str], advice: str = "") -> UserError:
        wanted = " and ".join(self.names or self.languages)
        return UserError(
            f"{self.path}{where}: cannot tell which of {', '.join(map(repr, labels))} are {wanted}. "
            f"Name the two with --columns SOURCE,TARGET{advice}"
        )

    def in_direction(self, rows: Iterable[tuple[tuple[str, ...], tuple[str, ...]]]) -> Iterator[Pair]:
        """The pairs of rows that give their language codes and a sentence for each. Other languages are counted."""
        skipped: collections.Counter[tuple[str, ...]] = collections.Counter()
        found = False
        for codes, sentences in rows:
            if order := _order(codes, self.languages) if codes else (0, 1):
                found = True
                yield sentences[order[0]], sentences[order[1]]
            else:
                skipped[codes] += 1
        if skipped:
            wanted = " and ".join(self.languages)
            others = ", ".join("/".join(codes) for codes, _ in skipped.most_common(5))
            if not found:
                raise OtherLanguages(f"{self.path} has no pair of {wanted}, only {others}")
            remark(f"{self.path}: passed over {skipped.total():,} entries that lack one of {wanted} ({others})")


class OtherLanguages(UserError):
    """A file is in order, but holds other languages than those asked for."""


def plain_name(path: File) -> PurePath:
    """The file's name without the suffix of its compression."""
    name = PurePath(path.name)
    return name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name


@functools.lru_cache(maxsize=1024)
def _order(codes: tuple[str, ...], languages: Pair) -> tuple[int, int] | None:
    """The places of the two codes that fit the source and the target best."""
    source, target = ([closeness(language, code) for code in codes] for language in languages)
    orders = [
        (one, other) for one, other in itertools.permutations(range(len(codes)), 2) if source[one] * target[other]
    ]
    return max(orders, key=lambda order: source[order[0]] + target[order[1]], default=None)
