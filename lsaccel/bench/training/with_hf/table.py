"""The Hugging Face benchmark's results as Markdown."""

from __future__ import annotations

from collections.abc import Sequence

from lsaccel.bench.report.results import Row
from lsaccel.bench.report.tables import GIB, markdown_table, ratio, shown
from lsaccel.bench.training.with_hf.cells import BEAMS, NEW_TOKENS, SYSTEMS

_WORKLOAD = ("task", "model", "precision", "sentences", "corpus")
_NOTES = (
    "Words are target tokens without padding. The models have the published shapes and random weights.",
    "Stock trains on batches grouped by length, with cuDNN attention off; lsaccel takes them in random order.",
    "Memory is the peak with the largest of 50 batches.",
    "The limit is the matrix products alone, plus 30 bytes a parameter. It leaves attention out.",
    f"Generation makes {NEW_TOKENS} tokens a sentence with {BEAMS} beams, on weights of the given type.",
)


def format_table(rows: Sequence[Row]) -> str:
    workloads: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        workloads.setdefault(tuple(str(row[name]) for name in _WORKLOAD), {})[row["system"]] = row
    lines = []
    for workload, systems in workloads.items():
        speeds, peaks = (
            {name: systems.get(name, {}).get(key) for name in SYSTEMS} for key in ("words_per_second", "peak_bytes")
        )
        failures = {name: row["status"] for name, row in systems.items() if row["status"] != "ok"}
        best_stock = max(filter(None, (speeds["stock"], speeds["compiled"])), default=None)
        lines.append(
            [
                *workload[:-1],
                *(failures.get(name) or shown(speeds[name], "{:,.0f}") for name in SYSTEMS),
                *(ratio(speeds["lsaccel"], best_stock), ratio(speeds["lsaccel"], speeds["limit"], "{:.0%}")),
                *(shown(peaks[name], "{:.1f}", GIB) for name in ("stock", "lsaccel")),
            ]
        )
    header = ["Task", "Model", "Type", "Batch", *SYSTEMS.values(), "Over stock", "Of the limit"]
    table = markdown_table([*header, "Stock's GiB", "lsaccel's GiB"], lines, text_columns=3)
    return "\n\n".join(["Words per second:", table, "\n".join(f"- {note}" for note in _NOTES)])
