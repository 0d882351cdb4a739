"""The JSON file of a benchmark: its `runs`, and a row for each cell in the section of its kind."""

from __future__ import annotations

import datetime
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lsaccel.bench.harness.workers import FAILED, OUT_OF_TIME
from lsaccel.errors import UserError
from lsaccel_startup import durable

FORMAT = 1
_TRAINING = ("model", "precision", "update_freq", "vocabulary", "world_size", "corpus", "max_tokens", "recipe")
# With its `system`, these fields tell a cell from the others in its section.
KEYS = {
    "train": _TRAINING,
    "logged": _TRAINING,
    "start": _TRAINING,
    "quality": ("corpus", "recipe", "seed"),
    "hf": ("task", "model", "precision", "sentences", "world_size", "corpus"),
    "generate": ("kind", "model", "precision", "size"),
    "kernels": ("group", "kernel", "sizes", "precision"),
    "gla": ("kind", "model", "precision", "length"),
    "neurst": ("model", "precision", "max_tokens"),
}
_DEFAULTS = {"recipe": "unmodified", "world_size": 1}  # a file may leave these out

Results = dict[str, Any]
Row = dict[str, Any]  # its `run` is a position in `runs`


def new_results(command: str, machine: dict[str, Any]) -> Results:
    date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    run = {"command": command, "date": date, "machine": machine}
    return {"format": FORMAT, "runs": [run], **{section: [] for section in KEYS}}


def key_of(section: str, row: Row) -> dict[str, Any]:
    return {field: (_DEFAULTS | row)[field] for field in KEYS[section]}


def system_of(row: Row) -> str:
    """NeurST's rows call it a variant, and a kernel's row holds all its systems."""
    return row.get("system") or row.get("variant") or "lsaccel"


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
    write_whole(path, json.dumps(results, indent=1) + "\n")


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    durable.replace(partial, path)


def load(path: Path) -> Results:
    try:
        results = {section: [] for section in KEYS} | json.loads(path.read_bytes())
        if results["format"] != FORMAT:
            raise UserError(f"{path} has format {results['format']}, and this lsaccel reads format {FORMAT}")
        devices = [run["machine"]["device"] for run in results["runs"]]
        rows = ((section, row) for section in KEYS for row in results[section])
        whole = devices and all(key_of(section, row) and 0 <= row["run"] < len(devices) for section, row in rows)
    except (ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise UserError(f"{path} is not a results file of `lsaccel bench`")
    return results


def merge(parts: Sequence[Results]) -> Results:
    """A later row replaces an earlier one for the same cell, unless it crashed or was not reached."""
    devices = {run["machine"]["device"] for part in parts for run in part["runs"]}
    if len(devices) > 1:
        raise UserError(f"these figures are from different devices, and do not compare: {', '.join(sorted(devices))}")
    merged: Results = {"format": FORMAT, "runs": [run for part in parts for run in part["runs"]]}
    first_runs = list(itertools.accumulate((len(part["runs"]) for part in parts), initial=0))
    for section in KEYS:
        rows: dict[str, Row] = {}
        for part, first_run in zip(parts, first_runs, strict=False):
            for row in part[section]:
                cell = json.dumps([key_of(section, row), system_of(row)])
                if cell not in rows or row.get("status") not in (FAILED, OUT_OF_TIME):
                    rows[cell] = row | {"run": first_run + row["run"]}
        merged[section] = list(rows.values())
    return merged
