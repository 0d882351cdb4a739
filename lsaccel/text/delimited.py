"""Read sentence pairs from tab-separated values or CSV."""

import collections
import csv
import itertools
from collections.abc import Iterator
from functools import cached_property

from lsaccel.errors import UserError
from lsaccel.text.columns import (
    Columns,
    code_columns,
    codes_of,
    looks_like_header,
    match_header,
    match_languages,
    match_names,
    numbered_columns,
    text_columns,
)
from lsaccel.text.reading import LONGEST_LINE, TOO_LONG, clean
from lsaccel.text.tables import SAMPLE_ROWS, Pair, Table

Row = tuple[int, list[str]]  # a line number, and the cells there

_SAMPLE_CELL = 200  # characters
_MOST_TITLE_ROWS = 10
_DELIMITERS = {"\t": "a tab", ";": "a semicolon", ",": "a comma", "|": "a bar"}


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
        rows = [cells for number, cells in sample if number >= self._first_line]
        named = match_languages(self._header, table.languages) is not None
        self._codes = codes_of(self._columns, self._header, rows) if table.follows_codes and not named else None
        self.names_languages = named or self._codes is not None
        self.description = table.describe([f"column {column + 1}" for column in self._columns], bool(self._codes))
        if self._first_line > 1:
            self.description += f", starting at line {self._first_line}"

    def __iter__(self) -> Iterator[Pair]:
        return self._table.in_direction(self._entries())

    def _entries(self) -> Iterator[tuple[tuple[str, ...], Pair]]:
        source, target = self._columns
        last_code = max(self._codes or [0])
        header = set(self._header)
        for number, cells in self._rows(self._delimiter, strict=True):
            if number < self._first_line:
                continue
            if cells == [TOO_LONG]:
                yield (), (TOO_LONG, TOO_LONG)
                continue
            if len(cells) <= max(source, target, last_code) or any(map(clean, cells[self._width :])):
                if not any(map(clean, cells)):
                    continue
                raise self._wrong_width(number, len(cells))
            pair = clean(cells[source]), clean(cells[target])
            if pair[0] in header and {*map(clean, cells), ""} == header | {""}:  # files joined with `cat`
                source, target = (list(map(clean, cells)).index(self._header[column]) for column in self._columns)
            elif any(pair):
                yield (cells[self._codes[0]].strip(), cells[self._codes[1]].strip()) if self._codes else (), pair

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
        return list(itertools.islice((row for row in short if any(row[1])), SAMPLE_ROWS))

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
        codes = set(code_columns([cells for _, cells in sample]) or ())
        for row in sample[: _MOST_TITLE_ROWS + 1]:
            if table.names and not numbered_columns(table.names):
                columns = match_names(row[1], table.names)
            else:
                columns = match_header(row[1], table.languages) if len(row[1]) > 1 else None
            if columns and set(columns) != codes and not _recurs(row, columns, sample):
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
        coded = code_columns([first]) and code_columns([cells for _, cells in rows])
        if chosen:
            self._columns, self._width = chosen, max(self._width, max(chosen) + 1)
        elif table.names or (len(first) > 1 and looks_like_header(first, table.languages) and not coded):
            raise table.unmatched(
                f", line {number}", first, ". If that row holds sentences, give numbers, as in --columns 1,2"
            )
        elif columns := text_columns([cells for _, cells in rows], self._width):
            self._columns = columns
        else:
            raise table.unmatched(f", line {number}", first, ", by their numbers")

    def _wrong_width(self, number: int, found: int) -> UserError:
        expected = self._width if found > self._width else max(*self._columns, *self._codes or ()) + 1
        advice = "Mend that line"
        if found > expected and self._delimiter == "\t":
            advice += " or, if the extra cells are notes, give the columns' numbers, as in --columns 1,2"
        elif found == 1 and number == self._first_line:
            advice += " or, if the file is CSV without a header, end its name in .csv"
        return UserError(
            f"{self._table.path}, line {number}: expected {expected} columns with {_DELIMITERS[self._delimiter]} "
            f"between them, but found {found}. {advice}"
        )


def _recurs(row: Row, columns: Columns, sample: list[Row]) -> bool:
    """Whether most other rows repeat one of those cells, which is then a value and not a column's name."""
    others = [cells for number, cells in sample if number != row[0]]
    return any(sum(cells[at : at + 1] == [row[1][at]] for cells in others) > len(others) / 2 for at in columns)


def _is_wrapped(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _filled_width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, start=1) if cell)


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(max(2, _filled_width(cells)) for _, cells in rows)
    return min(widths, key=lambda width: (-widths[width], width), default=2)
