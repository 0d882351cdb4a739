"""Read sentence pairs from records with named fields, flat or nested: JSON Lines and Parquet."""

import abc
import itertools
import json
import re
from collections.abc import Iterator, Sequence

from lsaccel.errors import UserError
from lsaccel.text.columns import codes_of, match_header, match_languages, match_names, numbered_columns
from lsaccel.text.reading import TOO_LONG, clean
from lsaccel.text.tables import SAMPLE_ROWS, Pair, Table

Fields = dict[str, object]  # a nested field goes by its path, as in `translation.de`

_PARQUET_ROWS = 1000
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Records(abc.ABC):
    unit: str  # what a record is called in a message

    def __init__(self, table: Table) -> None:
        self._table = table
        sample = list(itertools.islice(((n, fields) for n, fields in self._records(None) if fields), SAMPLE_ROWS))
        if not sample:
            raise UserError(f"there are no sentences in {table.path}")
        keys = list(sample[0][1])
        if table.names:
            columns = match_names(keys, table.names) or numbered_columns(table.names)
        else:
            columns = (0, 1) if keys == ["1", "2"] else match_header(keys, table.languages)
        if columns is None or max(columns) >= len(keys):
            raise table.unmatched(f", {self.unit} {sample[0][0]}", keys[:20])
        named = match_languages(keys, table.languages) is not None
        rows = [[fields.get(key) for key in keys] for _, fields in sample]
        codes = codes_of(columns, keys, rows) if table.follows_codes and not named else None
        self._keys, self._code_keys = [keys[index] for index in columns], [keys[index] for index in codes or ()]
        self.names_languages = named or codes is not None
        self.description = table.describe(map(repr, self._keys), codes is not None)

    def __iter__(self) -> Iterator[Pair]:
        return self._table.in_direction(self._entries())

    @abc.abstractmethod
    def _records(self, keys: Sequence[str] | None) -> Iterator[tuple[int, Fields | None]]:
        """Each record with its number, or None for one that is too long. Fields other than `keys` may be left out."""

    def _entries(self) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
        keys = self._keys + self._code_keys
        for number, fields in self._records(keys):
            texts = (TOO_LONG, TOO_LONG) if fields is None else tuple([self._text(fields, key, number) for key in keys])
            yield texts[2:], texts[:2]

    def _text(self, fields: Fields, key: str, number: int) -> str:
        value = fields.get(key)
        if key not in fields:
            fault = "is missing"
        elif value is None:
            return ""
        elif not isinstance(value, str):
            fault = "is not text"
        elif not value.isprintable() and _SURROGATE.search(value):
            fault = "has half of a surrogate pair"
        else:
            return clean(value)
        raise UserError(f"{self._table.path}, {self.unit} {number}: {key!r} {fault}. Mend or remove that {self.unit}")


class JsonLines(_Records):
    """An object on each line, or a list of two sentences."""

    unit = "line"

    def _records(self, keys: Sequence[str] | None) -> Iterator[tuple[int, Fields | None]]:
        decoder = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
        for number, line in self._table.filled_lines():
            try:
                yield number, None if line == TOO_LONG else dict(_flatten(decoder.decode(line)))
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{self._table.path}, line {number} is not JSON ({getattr(error, 'msg', error)}). "
                    "JSON Lines has one whole object on each line"
                ) from None


class Parquet(_Records):
    """Columns of text, or a structure of them as in the translation data sets of Hugging Face."""

    unit = "row"

    def _records(self, keys: Sequence[str] | None) -> Iterator[tuple[int, Fields | None]]:
        import pyarrow
        import pyarrow.parquet

        numbers = itertools.count(1)
        try:
            with self._table.path.open("rb") as stream:
                # A buffer size makes it read a page at a time, not a whole row group.
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                for batch in parquet.iter_batches(_PARQUET_ROWS, columns=keys, use_threads=False):
                    columns = pyarrow.Table.from_batches([batch])
                    while any(map(pyarrow.types.is_struct, columns.schema.types)):
                        columns = columns.flatten()
                    yield from ((next(numbers), fields) for fields in columns.to_pylist())
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{self._table.path} is damaged, cut short or not Parquet: {error}") from None


def _flatten(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
            yield from _flatten(inner, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
