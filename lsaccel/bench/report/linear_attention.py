"""The tables of `lsaccel bench gla`, each with the length from which linear attention wins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lsaccel.bench.linear_attention.cells import SYSTEMS
from lsaccel.bench.report.results import Row
from lsaccel.bench.report.tables import markdown_table, ratio, shown

_MIB = 1 << 20
_TITLES = {
    "op": "The op at width {width:,}, forward plus backward, {precision}",
    "training": "An update of the {model} model, {precision}",
    "decoding": "A decoding step of the {model} model for {sequences} sequences, {precision}",
}
_MEMORY = {"op": "Peak MiB beyond the inputs", "training": "Peak MiB", "decoding": "MiB of state"}

ByLength = dict[int, dict[str, Row]]


def linear_attention_tables(rows: Sequence[Row]) -> Iterator[str]:
    tables: dict[tuple[str, str], ByLength] = {}
    for row in sorted(rows, key=lambda row: list(_TITLES).index(row["kind"])):
        lengths = tables.setdefault((row["kind"], _TITLES[row["kind"]].format(**row)), {})
        lengths.setdefault(row["length"], {})[row["system"]] = row
    for (kind, title), lengths in tables.items():
        header = ["Length", *(f"{name}, ms" for name in SYSTEMS.values()), "GLA over the faster", _MEMORY[kind]]
        yield f"### Linear attention: {title[0].lower()}{title[1:]}"
        yield markdown_table(header, [_line(length, lengths[length]) for length in sorted(lengths)])
        yield verdict(lengths)


def verdict(lengths: ByLength) -> str:
    compared = [(length, *_times(lengths[length])) for length in sorted(lengths)]
    wins = [(length, own < best) for length, own, best in compared if own is not None and best is not None]
    last_loss = max((length for length, won in wins if not won), default=0)
    first = next((length for length, _ in wins if length > last_loss), None)
    return "GLA does not win at the longest length measured." if first is None else f"GLA wins from {first:,} tokens."


def _times(rows: dict[str, Row]) -> tuple[float | None, float | None]:
    """Of linear attention, and of the faster softmax attention."""
    times = {system: row["ms"] for system, row in rows.items() if "ms" in row}
    return times.pop("gla", None), min(times.values(), default=None)


def _line(length: int, rows: dict[str, Row]) -> list[str]:
    cells, (own, best) = [rows.get(system, {}) for system in SYSTEMS], _times(rows)
    times = [f"{row['ms']:.2f}" if "ms" in row else row.get("status", "-") for row in cells]
    memory = [shown(row.get("bytes"), "{:,.0f}", _MIB) for row in cells]
    return [f"{length:,}", *times, ratio(best, own), "-" if set(memory) == {"-"} else " / ".join(memory)]
