"""Find the text that each prefix of a split has for each language pair."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lsaccel.errors import UserError
from lsaccel.text.parallel import NoText, OneSide, ParallelText
from lsaccel.text.progress import remark
from lsaccel.text.tables import OtherLanguages, Pair

Finder = Callable[[Path, str, str], ParallelText]

_TAG = re.compile(r"<\w+> ")


class Weighted(NamedTuple):
    """A prefix whose pairs are each stored `weight` times. A fraction takes that share of them, evenly spaced."""

    prefix: Path
    weight: float = 1.0


@dataclass(frozen=True)
class Corpus:
    """One text in the direction of `languages`, which may be the reverse of the text's own."""

    text: ParallelText
    languages: Pair
    weight: float

    def __iter__(self) -> Iterator[Pair]:
        if self.text.languages == self.languages:
            return iter(self.text)
        return ((source, target) for target, source in self.text)


def find_corpora(prefixes: Sequence[Weighted], directions: Sequence[Pair], find: Finder) -> dict[Pair, list[Corpus]]:
    """Every prefix must serve some direction, and every direction must have some text."""
    found: dict[Pair, list[Corpus]] = {direction: [] for direction in directions}
    for prefix, weight in prefixes:
        if len(directions) == 1:
            texts = {directions[0]: _only_text(prefix, directions[0], find)}
        else:
            texts = {direction: text for direction in directions if (text := _text_among_many(prefix, direction, find))}
        if not texts:
            raise UserError(f"found no text of these language pairs under {prefix}, {_example(prefix, directions[0])}")
        for direction, text in texts.items():
            corpus = Corpus(text, direction, weight)
            if direction[::-1] in texts and _has_tagged_targets(corpus):
                remark(f"{text}: not used for {'-'.join(direction)}, since its {direction[1]} side starts with a tag")
            else:
                found[direction].append(corpus)
    for direction, corpora in found.items():
        if not corpora:
            raise UserError(f"found no text for {'-'.join(direction)}, {_example(prefixes[0].prefix, direction)}")
    return found


def _only_text(prefix: Path, direction: Pair, find: Finder) -> ParallelText:
    try:
        text = find(prefix, *_order_in_name(prefix, direction) or direction)
    except (NoText, OneSide):
        if not (named := _text_named_for_pair(prefix, direction, find)):
            raise
        text = named
    # The user's columns are the source and the target, whatever order the table's name has.
    return replace(text, languages=direction) if text.columns and len(text.files) == 1 else text


def _text_among_many(prefix: Path, direction: Pair, find: Finder) -> ParallelText | None:
    if text := _text_named_for_pair(prefix, direction, find):
        return text
    if order := _order_in_name(prefix, direction):
        return find(prefix, *order)
    # Text in several languages at once. A table that does not name its languages could be in any two of them.
    with contextlib.suppress(NoText, OneSide, OtherLanguages):
        text = find(prefix, *direction)
        if text.table is None or (text.table.names_languages and next(iter(text), None)):
            return text
    return None


def _order_in_name(prefix: Path, direction: Pair) -> Pair | None:
    """The order of the two languages in a name such as `news.de-en.tsv`, which is the order of its columns."""
    orders = (direction, direction[::-1])
    return next((order for order in orders if re.search(rf"(?<![^\W_]){'-'.join(order)}(?![^\W_])", prefix.name)), None)


def _text_named_for_pair(prefix: Path, direction: Pair, find: Finder) -> ParallelText | None:
    """`PREFIX.de-en`, or `de-en` in the folder PREFIX; failing that the same for `en-de`."""
    for order in (direction, direction[::-1]):
        for path in (Path(f"{prefix}.{'-'.join(order)}"), prefix / "-".join(order)):
            with contextlib.suppress(NoText):
                return find(path, *order)
    return None


def _has_tagged_targets(corpus: Corpus) -> bool:
    """Back-translations are tagged on their machine-made side, which the model should read but never write."""
    source, target = next(filter(all, corpus), ("", ""))
    return _TAG.match(target) is not None and _TAG.match(source) is None


def _example(prefix: Path, direction: Pair) -> str:
    stem = f"{prefix}.{'-'.join(direction)}"
    return f"such as {stem}.{direction[0]} with {stem}.{direction[1]}, or {stem}.tsv"
