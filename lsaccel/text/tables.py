"""Read sentence pairs from one file: tab-separated values, CSV or JSON Lines."""

import collections
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lsaccel.errors import UserError
from lsaccel.text.columns import Columns, looks_like_header, match_header, match_names, numbered_columns, text_columns
from lsaccel.text.reading import COMPRESSED_SUFFIXES, LONGEST_LINE, TOO_LONG, clean, read_lines

Pair = tuple[str, str]
Row = tuple[int, list[str]]  # a line number, and the cells there

_SAMPLE_ROWS = 200
_SAMPLE_CELL = 200  # characters
_MOST_TITLE_ROWS = 10
_DELIMITERS = {"\t": "a tab", ";": "a semicolon", ",": "a comma", "|": "a bar"}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    """A file of pairs. `names` are the columns that the user chose, by name or by number."""

    path: Path
    languages: Pair
    names: Pair | None = None
    encoding: str | None = None
    skip_long: bool = False

    def lines(self) -> Iterator[str]:
        return read_lines(self.path, self.encoding, self.skip_long)

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        lines, copies = itertools.tee(self.lines())
        return itertools.compress(enumerate(lines, start=1), map(str.strip, copies))

    def open(self) -> "JsonLines | DelimitedText":
        """A reader for the form that the file's first line shows."""
        first = next((line.strip() for _, line in self.filled_lines() if line != TOO_LONG), "")
        named_json = self.suffix in (".jsonl", ".ndjson", ".json") and first != ""
        is_json = "\t" not in first and (named_json or re.match(r'\{\s*"[^"]*"\s*:', first))
        return JsonLines(self) if is_json or (named_json and first.startswith("{")) else DelimitedText(self)

    @property
    def suffix(self) -> str:
        return (self.path.with_suffix("") if self.path.suffix in COMPRESSED_SUFFIXES else self.path).suffix.lower()

    def unmatched(self, number: int, labels: Iterable[str], advice: str = "") -> UserError:
        wanted = " and ".join(self.names or self.languages)
        return UserError(
            f"{self.path}, line {number}: cannot tell which of {', '.join(map(repr, labels))} are {wanted}. "
            f"Name the two with --columns SOURCE,TARGET{advice}"
        )


class JsonLines:
    """An object on each line, flat or nested, or a list of two sentences."""

    def __init__(self, table: Table) -> None:
        self._table = table
        number, line = next(entry for entry in table.filled_lines() if entry[1] != TOO_LONG)
        keys = list(self._fields(number, line))
        if table.names:
            columns = match_names(keys, table.names)
        else:
            columns = (0, 1) if keys == ["1", "2"] else match_header(keys, table.languages)
        if columns is None:
            raise table.unmatched(number, keys[:20])
        self._keys = keys[columns[0]], keys[columns[1]]
        self.description = " and ".join(
            f"{language} from {key!r}" for language, key in zip(table.languages, self._keys, strict=True)
        )

    def __iter__(self) -> Iterator[Pair]:
        for number, line in self._table.filled_lines():
            if line == TOO_LONG:
                yield TOO_LONG, TOO_LONG
                continue
            fields = self._fields(number, line)
            source, target = (self._sentence(fields, key, number) for key in self._keys)
            yield source, target

    def _fields(self, number: int, line: str) -> dict[str, object]:
        try:
            return dict(_flatten(json.loads(line, strict=False, parse_int=str, parse_float=str)))
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{self._table.path}, line {number} is not JSON ({getattr(error, 'msg', error)}). "
                "JSON Lines has one whole object on each line"
            ) from None

    def _sentence(self, fields: dict[str, object], key: str, number: int) -> str:
        value = fields.get(key)
        if key not in fields:
            fault = "is missing"
        elif not isinstance(value, str | None):
            fault = "is not text"
        elif value and _SURROGATE.search(value):
            fault = "has half of a surrogate pair"
        else:
            return clean(value or "")
        raise UserError(f"{self._table.path}, line {number}: {key!r} {fault}. Mend or remove that line")


def _flatten(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
            yield from _flatten(inner, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


class DelimitedText:
    """Rows of cells, perhaps under a title and a header."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._delimiter, sample = self._choose_delimiter()
        self._header: list[str] = []
        self._first_line, self._columns, self._width = 1, (0, 1), 2
        if sample:
            self._find_columns(sample)
        # Extra cells may be a delimiter inside a sentence. That is rare with tabs, so there the user's word is taken.
        if numbered_columns(table.names) and self._delimiter == "\t":
            self._width = LONGEST_LINE
        self.description = " and ".join(
            f"{language} from column {column + 1}"
            for language, column in zip(table.languages, self._columns, strict=True)
        )
        if self._first_line > 1:
            self.description += f", starting at line {self._first_line}"

    def __iter__(self) -> Iterator[Pair]:
        source, target = self._columns
        header = set(self._header)
        for number, cells in self._rows(self._delimiter, strict=True):
            if number < self._first_line:
                continue
            if cells == [TOO_LONG]:
                yield TOO_LONG, TOO_LONG
                continue
            if len(cells) <= max(source, target) or any(map(clean, cells[self._width :])):
                if not any(map(clean, cells)):
                    continue
                raise self._wrong_width(number, len(cells))
            pair = clean(cells[source]), clean(cells[target])
            if pair[0] in header and {*map(clean, cells), ""} == header | {""}:  # files joined with `cat`
                source, target = (list(map(clean, cells)).index(self._header[column]) for column in self._columns)
            elif any(pair):
                yield pair

    def _rows(self, delimiter: str, strict: bool, quoted: bool = False) -> Iterator[Row]:
        """The rows that are not blank, each with the line that it starts on."""
        quoted = quoted or delimiter != "\t" or self._quoted
        start: list[int] = []

        def lines() -> Iterator[str]:
            for number, line in self._table.filled_lines():
                start.append(number)
                yield line.replace("\r", " ").replace("\0", " ") + "\n"

        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        try:
            for cells in csv.reader(
                lines(),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                strict=strict,
                skipinitialspace=True,
            ):
                yield start[0], cells
                start.clear()
        except csv.Error as error:
            if strict:
                raise UserError(
                    f"{self._table.path}, line {start[0]}: a quoted cell does not end properly ({error}). "
                    "In CSV, a cell with a quotation mark is wrapped in them, and its own are doubled"
                ) from None

    @cached_property
    def _quoted(self) -> bool:
        """Whether quotation marks between tabs are a spreadsheet's wrapping, not part of the sentences.

        They are if each one belongs to a wrapped cell, and either some are doubled or every cell is wrapped.
        """
        doubled, all_wrapped = False, True
        for _, line in self._table.filled_lines():
            if '"' not in line:
                all_wrapped = all_wrapped and ("\t" not in line or not clean(line))
                continue
            for cell in filter(clean, line.split("\t")):
                if '"' not in cell:
                    all_wrapped = False
                elif _is_wrapped(cell):
                    doubled = doubled or '""' in cell[1:-1]
                else:
                    return self._even_only_if_quoted()
        return doubled or all_wrapped

    def _even_only_if_quoted(self) -> bool:
        """A spreadsheet also wraps a cell that holds a tab or a line break."""
        tabs = {line.count("\t") for _, line in self._table.filled_lines() if line != TOO_LONG}
        try:
            return len(tabs) > 1 and len({len(cells) for _, cells in self._rows("\t", strict=True, quoted=True)}) == 1
        except UserError:
            return False

    def _sample(self, delimiter: str) -> list[Row]:
        rows = (row for row in self._rows(delimiter, strict=False) if row[1] != [TOO_LONG])
        short = ((number, [clean(cell[:_SAMPLE_CELL]) for cell in cells[:_SAMPLE_CELL]]) for number, cells in rows)
        return list(itertools.islice((row for row in short if any(row[1])), _SAMPLE_ROWS))

    def _choose_delimiter(self) -> tuple[str, list[Row]]:
        """The one that shows a header. Otherwise a tab or, in a .csv file, the one that gives the most even rows."""
        samples = {}
        for delimiter in _DELIMITERS:
            samples[delimiter] = sample = self._sample(delimiter)
            if self._find_header(sample):
                return delimiter, sample
            if delimiter == "\t" and sample and all(len(cells) > 1 for _, cells in sample):
                return delimiter, sample

        def even_rows(delimiter: str) -> int:
            widths = collections.Counter(len(cells) for _, cells in samples[delimiter] if len(cells) > 1)
            return max(widths.values(), default=0)

        delimiter = max(samples, key=even_rows) if self._table.suffix == ".csv" else "\t"
        return delimiter, samples[delimiter]

    def _find_header(self, sample: list[Row]) -> tuple[Row, Columns] | None:
        table = self._table
        for row in sample[: _MOST_TITLE_ROWS + 1]:
            if table.names and not numbered_columns(table.names):
                columns = match_names(row[1], table.names)
            else:
                columns = match_header(row[1], table.languages) if len(row[1]) > 1 else None
            if columns:
                return row, numbered_columns(table.names) or columns
        return None

    def _find_columns(self, sample: list[Row]) -> None:
        table, chosen = self._table, numbered_columns(self._table.names)
        if found := self._find_header(sample):
            (number, self._header), self._columns = found
            self._first_line = number + 1
            self._width = max(_filled_width(self._header), max(self._columns) + 1)
            return
        opening = sample[: _MOST_TITLE_ROWS + 1]
        number, first = next((row for row in opening if sum(map(bool, row[1])) > 1), opening[0])
        # A title fills one cell. In a table of two columns, though, that may be a pair with an empty side.
        self._first_line = next((line for line, cells in opening if line == number or len(cells) == 2), number)
        rows = [row for row in sample if row[0] >= self._first_line]
        self._width = _usual_width(rows)
        if chosen:
            self._columns, self._width = chosen, max(self._width, max(chosen) + 1)
        elif table.names or (len(first) > 1 and looks_like_header(first, table.languages)):
            raise table.unmatched(number, first, ". If that row holds sentences, give numbers, as in --columns 1,2")
        elif columns := text_columns([cells for _, cells in rows], self._width):
            self._columns = columns
        else:
            raise table.unmatched(number, first, ", by their numbers")

    def _wrong_width(self, number: int, found: int) -> UserError:
        expected = self._width if found > self._width else max(self._columns) + 1
        advice = "Mend that line"
        if found > expected and self._delimiter == "\t":
            advice += " or, if the extra cells are notes, give the columns' numbers, as in --columns 1,2"
        elif found == 1 and number == self._first_line:
            advice += " or, if the file is CSV without a header, end its name in .csv"
        return UserError(
            f"{self._table.path}, line {number}: expected {expected} columns with {_DELIMITERS[self._delimiter]} "
            f"between them, but found {found}. {advice}"
        )


def _is_wrapped(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _filled_width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, start=1) if cell)


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(max(2, _filled_width(cells)) for _, cells in rows)
    return min(widths, key=lambda width: (-widths[width], width), default=2)
