"""The tables of `lsaccel bench generate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lsaccel.bench.generation.cells import BEAM, SOURCE_TOKENS, SYSTEMS, TARGET_TOKENS
from lsaccel.bench.report.results import Row
from lsaccel.bench.report.tables import markdown_table, ratio, shown


def generation_tables(rows: Sequence[Row]) -> Iterator[str]:
    if cells := _side_by_side(rows, "search"):
        sources = " and ".join(map(str, SOURCE_TOKENS))
        yield f"### One batch: random weights, beam {BEAM}, sources of {sources} tokens, {TARGET_TOKENS} tokens out"
        lines = [[*names, *_shown(pair, "seconds", "{:,.1f}", 1e-3), _ratio(pair, "seconds")] for names, pair in cells]
        yield markdown_table(["Model", "Precision", "Sentences", "Stock, ms", "lsaccel, ms", "Over stock"], lines, 2)
    if cells := _side_by_side(rows, "command"):
        yield f"### fairseq-generate: the test set, beam {BEAM}, from a cold start"
        speed = "tokens_per_second"
        lines = [
            [*names, *_shown(pair, speed, "{:,.0f}"), _ratio(pair[::-1], speed), *_shown(pair, "bleu", "{:.2f}")]
            + _shown(pair, "seconds", "{:.1f}")
            for names, pair in cells
        ]
        header = ["Model", "Precision", "--batch-size", "Stock, tokens/s", "lsaccel, tokens/s", "Over stock"]
        yield markdown_table(
            [*header, "Stock, BLEU", "lsaccel, BLEU", "Stock in all, s", "lsaccel in all, s"], lines, 2
        )
    if epochs := [row for row in rows if row["kind"] == "epoch"]:
        yield "### An epoch with --eval-bleu and fairseq's default checkpoints: the mean after the first"
        parts = [f"{part}_seconds" for part in ("training", "validation", "saving", "whole")]
        lines = [
            [row["system"], row["model"], row["precision"], str(row["size"])]
            + [shown(row.get(part), "{:.2f}") for part in parts]
            + [ratio(row.get(parts[0]), row.get(parts[-1]), "{:.0%}")]
            for row in epochs
        ]
        header = ["System", "Model", "Precision", "Epochs", "Training, s", "Validation, s", "Saving, s", "All, s"]
        yield markdown_table([*header, "Training's share"], lines, 3)


def _side_by_side(rows: Sequence[Row], kind: str) -> list[tuple[list[str], list[Row]]]:
    """Each cell's names, and its rows for stock and for lsaccel."""
    cells: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in (row for row in rows if row["kind"] == kind):
        cells.setdefault((row["model"], row["precision"], str(row["size"])), {})[row["system"]] = row
    return [(list(names), [found.get(system, {}) for system in SYSTEMS]) for names, found in cells.items()]


def _shown(pair: Sequence[Row], field: str, pattern: str, unit: float = 1.0) -> list[str]:
    return [shown(row.get(field), pattern, unit) for row in pair]


def _ratio(pair: Sequence[Row], field: str) -> str:
    return ratio(pair[0].get(field), pair[1].get(field), "{:.1f}×")
