"""Results as Markdown. A table has a line for each cell's key, and its columns set the systems side by side."""

from __future__ import annotations

import itertools
import json
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lsaccel.bench.harness.workers import OK
from lsaccel.bench.hf.jobs import JOBS
from lsaccel.bench.quality.recipes import TUNED, USUAL
from lsaccel.bench.report.results import KEYS, Results, Row, key_of, system_of
from lsaccel.bench.training.recipes import RECIPES, UNMODIFIED
from lsaccel.bench.training.workload import COLD
from lsaccel.errors import UserError

_NONE = "-"
_GIB = 1 << 30
_SAME_BLEU = 0.3  # scores that lie this near count as the same
_SPEED, _TIME = "words_per_second", "ms_per_update"
_HEADINGS = {"max_tokens": "`--max-tokens`", "world_size": "Ranks", "task": "Job", "sentences": "Batch"}
_TITLES = {name: each.title for name, each in (JOBS | RECIPES).items()}
# In a page, `<!-- bench TABLE FIELD=VALUE,VALUE ... -->` and `<!-- end -->` enclose a table.
_MARKED = re.compile(r"^(<!-- bench (\S+)(.*?) -->\n).*?^(?=<!-- end -->)", re.MULTILINE | re.DOTALL)


class Line(NamedTuple):
    section: str
    key: dict[str, Any]
    rows: Sequence[Row]  # of the whole section

    def row(self, system: str, **other_key: object) -> Row:
        wanted = (self.key | other_key, system)
        return next((row for row in self.rows if (key_of(self.section, row), system_of(row)) == wanted), {})


Column = Callable[[Line], str]


def _value(system: str, field: str, pattern: str = "{:,.0f}", unit: float = 1.0) -> Column:
    def column(line: Line) -> str:
        row = line.row(system)
        if row.get(field) is None:
            return _NONE if row.get("status", OK) == OK else row["status"]
        return pattern.format(row[field] / unit) + " (partly stock)" * bool(row.get("warnings"))

    return column


def _ratio(field: str, above: str, below: str, pattern: str = "{:.1f}×", **below_key: object) -> Column:
    def column(line: Line) -> str:
        first, second = line.row(above), line.row(below, **below_key)
        if first is second or not (first.get(field) and second.get(field)):
            return _NONE
        return pattern.format(first[field] / second[field])

    return column


def _memory(*systems: str, field: str = "reserved_bytes") -> Column:
    def column(line: Line) -> str:
        sizes = [line.row(system).get(field) for system in systems]
        return " / ".join(f"{size / _GIB:.1f}" if size else _NONE for size in sizes) if any(sizes) else _NONE

    return column


def _kernel(way: str, over_own: bool = False) -> Column:
    def column(line: Line) -> str:
        row = line.row("lsaccel")
        passes = [row[direction] for direction in ("forward", "backward") if direction in row]
        if not passes or passes[0][f"{way}_us"] is None:
            return _NONE if passes or over_own else row["status"]
        time, own = (sum(each[f"{name}_us"] for each in passes) for name in (way, "lsaccel"))
        return f"{time / own:.2f}×" if over_own else f"{time:,.1f}"

    return column


_OVER_STOCK = {"Over stock": _ratio(_SPEED, "lsaccel", "stock")}
_SCALING = {"Over one rank": _ratio(_SPEED, "lsaccel", "lsaccel", "{:.2f}×", world_size=1)}
_PEAKS = {"Peak GiB, stock / lsaccel": _memory("stock", "lsaccel")}
_TRAINING = {
    **{"Stock": _value("stock", _SPEED), "With fused Adam": _value("fused-adam", _SPEED)},
    "Plain PyTorch": _value("pytorch", _SPEED),
    **{"lsaccel": _value("lsaccel", _SPEED), "With FP8": _value("lsaccel-fp8", _SPEED)},
    **{"The limit": _value("limit", _SPEED), "FP8's limit": _value("limit-fp8", _SPEED)},
    **_OVER_STOCK,
    "Of the limit": _ratio(_SPEED, "lsaccel", "limit", "{:.0%}"),
    "Of unmodified": _ratio(_SPEED, "lsaccel", "lsaccel", "{:.0%}", recipe=UNMODIFIED),
    **_SCALING,
    **_PEAKS,
}
_MILLISECONDS = {
    **{f"{name.capitalize()}, ms": _value(name, _TIME, "{:,.1f}") for name in ("stock", "compiled")},
    **{"lsaccel, ms": _value("lsaccel", _TIME, "{:,.1f}"), "The limit, ms": _value("limit", _TIME, "{:,.1f}")},
}


class Table(NamedTuple):
    section: str
    title: str
    columns: Mapping[str, Column]
    where: Mapping[str, Sequence[str]] = {}


TABLES = {
    "train": Table("train", "fairseq: words per second", _TRAINING),
    "logged": Table("logged", "Words per second, as `fairseq-train` logs them", _TRAINING),
    "update": Table(
        "train",
        "An update with each optimizer",
        {"Milliseconds": _value("lsaccel", _TIME, "{:.1f}"), "Peak GiB": _memory("lsaccel")},
        {"recipe": [UNMODIFIED, "muon"]},
    ),
    "start": Table(
        "start",
        "Seconds for the first updates",
        {
            "Stock": _value("stock", "seconds", "{:.1f}"),
            "lsaccel, empty kernel cache": _value(COLD, "seconds", "{:.1f}"),
            "lsaccel, filled cache": _value("lsaccel", "seconds", "{:.1f}"),
        },
    ),
    "hf": Table("hf", "Hugging Face: an update, or a call", _MILLISECONDS | _OVER_STOCK | _SCALING | _PEAKS),
    "search": Table(
        "generate",
        "fairseq's beam search on one batch",
        {f"{name}, ms": _value(name.lower(), "seconds", "{:,.1f}", 1e-3) for name in ("Stock", "lsaccel")}
        | {"Over stock": _ratio("seconds", "stock", "lsaccel")},
        {"kind": ["search"]},
    ),
    "whole-runs": Table(
        "generate",
        "An epoch with BLEU and checkpoints, and `fairseq-generate`",
        {f"{name}, s": _value(name.lower(), "whole_seconds", "{:.2f}") for name in ("Stock", "lsaccel")}
        | {f"{name}, tokens/s": _value(name.lower(), "tokens_per_second") for name in ("Stock", "lsaccel")}
        | {f"{name}, BLEU": _value(name.lower(), "bleu", "{:.2f}") for name in ("Stock", "lsaccel")},
        {"kind": ["epoch", "command"]},
    ),
    "kernels": Table(
        "kernels",
        "Kernels, forward plus backward",
        {
            "lsaccel, µs": _kernel("lsaccel"),
            "Over PyTorch": _kernel("eager", True),
            "Over `torch.compile`": _kernel("compiled", True),
        },
    ),
    "gla": Table(
        "gla",
        "Gated linear attention beside softmax attention",
        {
            "GLA, ms": _value("gla", "ms", "{:.2f}"),
            "lsaccel's attention, ms": _value("lsaccel", "ms", "{:.2f}"),
            "PyTorch's attention, ms": _value("pytorch", "ms", "{:.2f}"),
            "GLA's speed": _ratio("ms", "lsaccel", "gla", "{:.2f}×"),
            "Peak GiB, GLA / attention": _memory("gla", "lsaccel"),
        },
    ),
    "neurst": Table(
        "neurst",
        "NeurST: words per second",
        {name: _value(name, _SPEED) for name in ("stock", "stock-xla", "lsaccel", "lsaccel-xla")}
        | {**_OVER_STOCK, "With XLA, over stock": _ratio(_SPEED, "lsaccel-xla", "stock-xla")},
    ),
}


def render(results: Results) -> str:
    """Every table that has a line. What all its lines share stands in its title."""
    parts = [describe_machines(results)]
    for name, table in TABLES.items():
        lines = lines_of(results, table)
        if lines and (name != "update" or any(line.key["recipe"] == "muon" for line in lines)):
            shared = [field for field in KEYS[table.section] if field not in _varying(lines)]
            facts = "; ".join(f"{_heading(field).lower()}: {_label(lines[0].key[field])}" for field in shared)
            parts += [f"### {table.title}", *[f"{facts}."] * bool(facts), _markdown(table, lines)]
    if results["quality"]:
        parts += ["### Training time to the same BLEU", _time_to_bleu(results["quality"])]
    return "\n\n".join(parts) + "\n"


def fill_page(page: str, results: Results) -> str:
    """Writes each marked table of a Markdown page anew."""

    def filled(marked: re.Match[str]) -> str:
        name, where = marked[2], dict(word.partition("=")[::2] for word in marked[3].split())
        if name == "machine":
            return f"{marked[1]}{describe_machines(results)}\n"
        if name == "quality":
            return marked[1] + (_time_to_bleu(results[name]) if results[name] else "Not measured.") + "\n"
        if name not in TABLES or not set(where) <= set(KEYS[TABLES[name].section]):
            raise UserError(f"there is no table for {marked[1].strip()}. The tables are {', '.join(TABLES)}")
        table = TABLES[name]._replace(where={**TABLES[name].where, **{k: v.split(",") for k, v in where.items()}})
        lines = lines_of(results, table)
        return marked[1] + (_markdown(table, lines) if lines else "Not measured.") + "\n"

    return _MARKED.sub(filled, page)


def describe_machines(results: Results) -> str:
    def described(machine: dict[str, Any]) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        if not machine["gpus"]:
            return f"These are CPU figures ({machine['device']}), and say nothing about speed on a GPU. {versions}."
        host = (
            f", driver {machine.get('driver')}, on a host with {machine['cores']} cores" if "cores" in machine else ""
        )
        return f"{machine['device']}{host}; {versions}."

    return "\n\n".join(dict.fromkeys(described(run["machine"]) for run in results["runs"]))


def lines_of(results: Results, table: Table) -> list[Line]:
    rows = results[table.section]
    keys = {json.dumps(key): key for key in (key_of(table.section, row) for row in rows)}.values()
    chosen = [key for key in keys if all(str(key[field]) in values for field, values in table.where.items())]
    chosen.sort(key=lambda key: [values.index(str(key[field])) for field, values in table.where.items()])
    return [Line(table.section, key, rows) for key in chosen]


class Curve(NamedTuple):
    """One recipe on one corpus, as means over its seeds."""

    corpus: str
    recipe: str
    seconds: list[float]
    bleu: list[float]
    updates: int
    last_bleu: list[float]  # of each seed
    stock_seconds: float | None


def curves(rows: Sequence[Row]) -> Iterator[Curve]:
    """Stock is timed for a few updates, and is taken to need as many as lsaccel does with the same recipe."""
    done = [row for row in rows if row["status"] == OK]
    for corpus, recipe in dict.fromkeys((row["corpus"], row["recipe"]) for row in done if row["curve"]):
        runs = [row for row in done if (row["corpus"], row["recipe"]) == (corpus, recipe)]
        stock, own = ([row for row in runs if row["system"] == system] for system in ("stock", "lsaccel"))
        times = [row["update_ms"] for row in own if "update_ms" in row]
        update, points = statistics.median(times) / 1000, [row["curve"] for row in own]
        bleu = [statistics.fmean(point["bleu"] for point in each) for each in zip(*points, strict=True)]
        seconds, updates = [point["updates"] * update for point in points[0]], int(points[0][-1]["updates"])
        stocks = stock[0]["update_ms"] / 1000 * updates if stock else None
        yield Curve(corpus, recipe, seconds, bleu, updates, [curve[-1]["bleu"] for curve in points], stocks)


def _time_to_bleu(rows: Sequence[Row]) -> str:
    lines, runs = [], list(curves(rows))
    for curve in runs:
        scores, last = curve.last_bleu, {run.recipe: run.bleu[-1] for run in runs if run.corpus == curve.corpus}
        bleu = f"{curve.bleu[-1]:.1f}" + f" ({min(scores):.1f}–{max(scores):.1f})" * (len(scores) > 1)
        times = [_seconds_to(curve, last[name] - _SAME_BLEU) if name in last else _NONE for name in (USUAL, TUNED)]
        stock = _NONE if curve.stock_seconds is None else f"{curve.stock_seconds:,.0f}"
        run = [curve.corpus, curve.recipe, str(len(scores)), f"{curve.updates:,}", bleu]
        lines.append([*run, f"{curve.seconds[-1]:.1f}", stock, *times])
    header = ["Corpus", "Recipe", "Seeds", "Updates", "Test BLEU (range)", "lsaccel, s", "Stock, s"]
    return _aligned([*header, *(f"To {name}'s BLEU, s" for name in (USUAL, TUNED))], lines, 2)


def _seconds_to(curve: Curve, target: float) -> str:
    for (start, low), (end, high) in itertools.pairwise([(0.0, 0.0), *zip(curve.seconds, curve.bleu, strict=True)]):
        if high >= target > low:
            return f"{start + (end - start) * (target - low) / (high - low):.1f}"
    return "not reached"


def _varying(lines: Sequence[Line]) -> list[str]:
    return [field for field, first in lines[0].key.items() if any(line.key[field] != first for line in lines)]


def _heading(field: str) -> str:
    return _HEADINGS.get(field, field.replace("_", " ").capitalize())


def _label(value: object) -> str:
    if isinstance(value, list):
        return " × ".join(map(_label, value))
    return f"{value:,}" if isinstance(value, int) else _TITLES.get(str(value), str(value))


def _markdown(table: Table, lines: Sequence[Line]) -> str:
    fields = [field for field in _varying(lines) if field != "group"]
    cells = [[_label(line.key[f]) for f in fields] + [each(line) for each in table.columns.values()] for line in lines]
    return _aligned([*map(_heading, fields), *table.columns], cells, len(fields))


def _aligned(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Columns line up in a terminal too. Those with nothing in them are left out."""
    columns = []
    for index, column in enumerate(zip(header, *rows, strict=False)):
        if set(column[1:]) - {_NONE}:
            width, left = max(map(len, column)), index < text_columns
            cells = [cell.ljust(width) if left else cell.rjust(width) for cell in column]
            columns.append([cells[0], "-" * width if left else "-" * (width - 1) + ":", *cells[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
