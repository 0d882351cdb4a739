"""The JSON file of a benchmark: its `runs`, and a row for each cell in the section of its kind."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lsaccel.bench.training.recipes import UNMODIFIED
from lsaccel.errors import UserError

FORMAT = 1
WORKLOAD = ("model", "precision", "update_freq", "vocabulary", "world_size", "corpus")
_KEYS = {
    "train": (*WORKLOAD, "max_tokens", "system"),
    "hf": ("task", "model", "precision", "sentences", "corpus", "system"),
    "kernels": ("group", "kernel", "sizes", "precision"),
    "generate": ("kind", "model", "precision", "size", "system"),
    "gla": ("kind", "model", "precision", "length", "system"),
    "neurst": ("max_tokens", "variant"),
}

Results = dict[str, Any]
Row = dict[str, Any]  # its `run` is a position in `runs`


def new_results(*runs: dict[str, Any]) -> Results:
    return {"format": FORMAT, "runs": list(runs), **{section: [] for section in _KEYS}}


def free_path(chosen: Path | None, stem: str) -> Path:
    """Where to write the JSON, with the plot beside it. Figures can take long to measure, so none is overwritten."""
    folder = Path() if chosen is None else chosen.parent
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UserError(f"cannot write to {folder.resolve()}. Choose another --output")
    if chosen is None:
        names = (Path(f"{stem}{f'-{number}' if number > 1 else ''}.json") for number in itertools.count(1))
        return next(path for path in names if not path.exists() and not path.with_suffix(".png").exists())
    if chosen.suffix != ".json":
        raise UserError(f"--output must end in .json, and {chosen} does not")
    for path in (chosen, chosen.with_suffix(".png")):
        if path.exists():
            raise UserError(f"{path} already exists. Remove it, or choose another --output")
    return chosen


def save(results: Results, path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def load(path: Path) -> Results:
    try:
        results = json.loads(path.read_bytes())
        if results["format"] != FORMAT:
            raise UserError(f"{path} has format {results['format']}, and this lsaccel reads format {FORMAT}")
        for section in ("generate", "hf", "gla"):
            results.setdefault(section, [])  # earlier releases wrote none
        devices = [run["machine"]["device"] for run in results["runs"]]
        whole = devices and all(
            set(keys) <= set(row) and 0 <= row["run"] < len(devices)
            for section, keys in _KEYS.items()
            for row in results[section]
        )
    except (ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise UserError(f"{path} is not a results file of `lsaccel bench`")
    return results


def merge(parts: Sequence[Results]) -> Results:
    """A later row replaces an earlier one for the same cell, unless it is a crash."""
    devices = {run["machine"]["device"] for part in parts for run in part["runs"]}
    if len(devices) > 1:
        raise UserError(f"these figures are from different devices, and do not compare: {', '.join(sorted(devices))}")
    merged = new_results(*(run for part in parts for run in part["runs"]))
    for section, keys in _KEYS.items():
        rows: dict[str, Row] = {}
        first_run = 0
        for part in parts:
            for row in part[section]:
                cell = json.dumps([*(row[key] for key in keys), recipe_of(row)])
                if cell not in rows or row.get("status") != "failed":
                    rows[cell] = row | {"run": first_run + row["run"]}
            first_run += len(part["runs"])
        merged[section] = list(rows.values())
    return merged


def recipe_of(row: Row) -> str:
    return row.get("recipe", UNMODIFIED)


def by_workload(rows: Sequence[Row]) -> dict[tuple[Any, ...], dict[int, dict[str, Row]]]:
    """The unmodified recipe's training rows by workload, then by batch size, then by system."""
    grouped: dict[tuple[Any, ...], dict[int, dict[str, Row]]] = {}
    for row in (row for row in rows if recipe_of(row) == UNMODIFIED):
        sizes = grouped.setdefault(tuple(row[name] for name in WORKLOAD), {})
        sizes.setdefault(row["max_tokens"], {})[row["system"]] = row
    return {workload: dict(sorted(sizes.items())) for workload, sizes in grouped.items()}
