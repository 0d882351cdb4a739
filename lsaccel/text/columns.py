"""Decide which two columns of a table, or keys of a record, hold the sentences."""

import os
import re
from collections.abc import Sequence

from lsaccel.languages import closest, parse_language

Columns = tuple[int, int]

_SOURCE_WORDS = {"source", "src", "original"}
_TARGET_WORDS = {"target", "tgt", "trg", "translation", "translated"}
_TEXT_WORDS = {"text", "sentence", "sentences", "sent", "segment", "string"}
_OTHER_WORDS = {"input", "output", "reference", "ref", "col", "column", "lang", "language", "side", "id", "a", "b"}
_CODE_WORDS = {"lang", "language", "code", "locale"}
_LONGEST_LABEL = 60
_SHORTEST_BOILERPLATE = 6  # characters at the start of every cell, as in a licence


def match_header(labels: Sequence[str], languages: tuple[str, str]) -> Columns | None:
    """The columns that are named for the two languages or, failing that, as source and target."""
    return match_languages(labels, languages) or _match_roles(labels, _TEXT_WORDS)


def match_languages(labels: Sequence[str], languages: tuple[str, str]) -> Columns | None:
    labels = [label if len(label) <= _LONGEST_LABEL else "" for label in labels]
    for spellings in (labels, [_language_in(label) for label in labels]):
        source, target = (closest(language, spellings) for language in languages)
        if source is not None and target is not None and source != target:
            return source, target
    return None


def _match_roles(labels: Sequence[str], filler: set[str]) -> Columns | None:
    roles = [set(_words(label.rpartition(".")[2])) - filler for label in labels]
    sources, targets = (
        [index for index, words in enumerate(roles) if words and words <= role]
        for role in (_SOURCE_WORDS, _TARGET_WORDS)
    )
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def code_columns(rows: Sequence[Sequence[object]]) -> Columns | None:
    """The two columns in which each row states its own languages, as in `deu, eng, Ja., Yes.`"""
    rows = [row for row in rows if len(row) >= 4]
    found = [index for index, cells in enumerate(zip(*rows, strict=False)) if _are_mostly_codes(cells)]
    return (found[0], found[1]) if len(found) == 2 else None


def codes_of(columns: Columns, labels: Sequence[str], rows: Sequence[Sequence[object]]) -> Columns | None:
    """The column that states the language of each of `columns`: by its label, or else in the same order."""
    codes = code_columns(rows)
    if codes is None or set(codes) & set(columns):
        return None
    if by_role := _match_roles([label * (index in codes) for index, label in enumerate(labels)], _CODE_WORDS):
        return by_role
    return codes if columns[0] < columns[1] else (codes[1], codes[0])


def match_names(labels: Sequence[str], names: tuple[str, str]) -> Columns | None:
    """The columns that --columns names. A nested key goes by its whole path, or by its last part."""
    found = []
    for name in names:
        exact = [index for index, label in enumerate(labels) if label.lower() == name.lower()]
        found.append(exact or [index for index, label in enumerate(labels) if label.endswith(f".{name}")])
    return (found[0][0], found[1][0]) if len(found[0]) == len(found[1]) == 1 else None


def numbered_columns(names: tuple[str, str] | None) -> Columns | None:
    if names and all(name.isdecimal() and int(name) > 0 for name in names):
        return int(names[0]) - 1, int(names[1]) - 1
    return None


def looks_like_header(row: Sequence[str], languages: tuple[str, str]) -> bool:
    """Whether a row names columns. `Yes`, `Ja` and `English`, `Englisch` are sentences."""
    labels = [cell for cell in row if cell]
    if any(len(label) > _LONGEST_LABEL or label.endswith((".", "!", "?", "。")) for label in labels):
        return False
    spellings = [spelling for spelling in map(_language_in, labels) if _is_plainly_a_language(spelling)]
    named = {language.language for language in map(parse_language, spellings) if language}
    if len(named) > 1:
        return True
    if len(spellings) == 1 and any(closest(language, spellings) is not None for language in languages):
        return True
    known = _SOURCE_WORDS | _TARGET_WORDS | _TEXT_WORDS | _OTHER_WORDS
    generic = {
        label.lower()
        for label in labels
        if (len(label) > 1 and _words(label) and set(_words(label)) <= known) or re.fullmatch(r"[a-z]+(_\w+)+", label)
    }
    return len(generic) + bool(spellings) > 1


def text_columns(rows: Sequence[Sequence[str]], width: int) -> Columns | None:
    """The first two columns that hold sentences, passing over ids, scores, tags and licences."""
    if width == 2:
        return 0, 1
    found, varied = [], []
    for index in range(width):
        cells = [row[index] for row in rows if index < len(row) and row[index]]
        prose = sum(map(_is_prose, cells))
        if prose > len(cells) / 10 and (len(cells) < 3 or len(set(cells)) > 1) and not _are_mostly_codes(cells):
            found.append(index)
            if len(os.path.commonprefix(cells)) < _SHORTEST_BOILERPLATE:
                varied.append(index)
    found = varied if len(varied) > 1 else found
    return (found[0], found[1]) if len(found) > 1 else None


def _is_prose(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and (" " in cell or not cell.isascii() or cell.endswith((".", "!", "?")))


def _words(label: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).lower())


def _language_in(label: str) -> str:
    """What is left of `text_en`, `Source (English)` or `translation.en` without the words that name no language."""
    filler = "|".join(_SOURCE_WORDS | _TARGET_WORDS | _TEXT_WORDS)
    rest = re.sub(rf"(?i)(?<![a-z])({filler})(?![a-z])", "", label).strip("_-:. ")
    return rest.strip("()[]") if rest.startswith(("(", "[")) else rest.rpartition(".")[2]


def _are_mostly_codes(cells: Sequence[object]) -> bool:
    return sum(isinstance(cell, str) and _is_language_code(cell) for cell in cells) > len(cells) / 2


def _is_language_code(cell: str) -> bool:
    return re.fullmatch(r"([a-z]{2,3}|[A-Z]{2,3})([-_]\w+)*", cell) is not None and parse_language(cell) is not None


def _is_plainly_a_language(spelling: str) -> bool:
    """Most short words are the code of some small language, and many words are the name of one."""
    language = parse_language(spelling)
    if language is None or (len(spelling) <= 3 and spelling.isascii() and spelling.istitle()):
        return False
    return len(language.language or "") == 2 or language.script is not None
