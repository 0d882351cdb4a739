"""Measures a list of cells, and saves the results after each. This process imports no framework."""

from __future__ import annotations

import contextlib
import datetime
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lsaccel.bench.generation.cells import Cell as GenerationCell
from lsaccel.bench.harness.sensors import Sensors
from lsaccel.bench.harness.workers import FAILED, OK, Task, WorkerPool
from lsaccel.bench.kernels.grid import KernelCell
from lsaccel.bench.linear_attention.cells import LengthCell
from lsaccel.bench.report import results as files
from lsaccel.bench.training.recipes import UNMODIFIED
from lsaccel.bench.training.with_hf.cells import HfCell
from lsaccel.bench.training.workload import ALL_SYSTEMS, Cell
from lsaccel.text.progress import remark

AnyCell = Cell | HfCell | KernelCell | GenerationCell | LengthCell

_LIMIT = "lsaccel.bench.training.limit"
_MODULES = {"pytorch": "lsaccel.bench.training.with_pytorch", "limit": _LIMIT, "limit-fp8": _LIMIT}
_BYTES_FOR_A_LANE = 12 << 30  # of the card, for a worker's context and its rehearsal


class Plan(NamedTuple):
    cells: Sequence[AnyCell]
    corpus: str = ""  # a description of the text, if any is read


def plan_tasks(cells: Sequence[AnyCell], lanes: int) -> list[Task]:
    """A system that has several things to compile gets up to `lanes` workers, which compile side by side."""
    tasks = []
    compilations: dict[str, dict[Hashable, int]] = {}
    for cell in cells:
        if isinstance(cell, GenerationCell | LengthCell):
            tasks.append(cell.task())
            continue
        if isinstance(cell, KernelCell):
            name, module, ranks = "kernels", "lsaccel.bench.kernels.times", 1
        elif isinstance(cell, HfCell):
            name, module, ranks = cell.system, "lsaccel.bench.training.with_hf.worker", 1
        else:
            name, module = cell.system, _MODULES.get(cell.system, "lsaccel.bench.training.with_fairseq")
            ranks = 1 if name in _MODULES else cell.world_size
        seen = compilations.setdefault(name, {})
        lane = seen.setdefault(_compilation(cell), len(seen)) % lanes
        tasks.append(Task(f"{name} worker {lane + 1}" + f" of {ranks} ranks" * (ranks > 1), module, cell, ranks))
    return tasks


def _compilation(cell: Cell | HfCell | KernelCell) -> Hashable:
    """Cells that agree in this share their compiled code."""
    if isinstance(cell, KernelCell):
        return cell if cell.compile_mode == "static" else (cell.group, cell.precision)
    if not isinstance(cell, Cell):
        return None
    if cell.system in ("lsaccel", "lsaccel-fp8") or (cell.system == "pytorch" and cell.compile_mode != "off"):
        by_size = cell.system == "pytorch" and cell.compile_mode == "static"
        return cell.model.shallow(), cell.precision, by_size and cell.max_tokens, cell.recipe
    return cell.recipe


def run_cells(pool: WorkerPool, machine: dict[str, Any], plan: Plan, command: str, output: Path) -> files.Results:
    machine, (cells, corpus) = dict(machine), plan
    sensors = _open_sensors(machine.pop("uuid", None)) if machine["gpus"] else None
    results = files.new_results(describe_run(command, machine | (sensors.limits() if sensors else {})))
    lanes = max(1, min(machine["cores"] // 2, machine.get("memory_bytes", 0) // _BYTES_FOR_A_LANE))
    tasks = plan_tasks(cells, lanes)
    remark("setting up; compiling can take minutes the first time")
    began = time.monotonic()
    with sensors.watching() if sensors else contextlib.nullcontext(), contextlib.closing(pool.run(tasks)) as outcomes:
        for position, outcome in outcomes:
            cell, spans, details = cells[position], outcome.pop("timed_spans", ()), outcome.pop("details", "")
            row = {**cell.key(), **outcome, "card": sensors and sensors.during(spans), "run": 0}
            if isinstance(cell, KernelCell):
                results["kernels"].append(row)
            elif isinstance(cell, LengthCell):
                results["gla"].append(row)
            elif isinstance(cell, GenerationCell):
                results["generate"].append(row)
            else:
                section = "hf" if isinstance(cell, HfCell) else "train"
                results[section].append(row | {"corpus": corpus, "timing": cell.timing._asdict()})
            files.save(results, output)
            remark(f"[{position + 1}/{len(cells)}, {time.monotonic() - began:.0f} s] {_progress(row)}")
            if row["status"] == FAILED:
                remark(details)
    return results


def describe_run(command: str, machine: dict[str, Any]) -> dict[str, Any]:
    date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return {"command": command, "date": date, "machine": machine}


def count_failures(results: files.Results) -> int:
    return sum(
        row["status"] == FAILED for section in ("train", "hf", "kernels", "generate", "gla") for row in results[section]
    )


def _open_sensors(uuid: str | None) -> Sensors | None:
    try:
        return Sensors.open(uuid)
    except OSError as error:
        remark(f"clocks and power will not be recorded: {error}")
        return None


def _progress(row: files.Row) -> str:
    if "sequences" in row:
        name = f"{row['system']}, {row['kind']}, {row['model']}, {row['length']:,} tokens"
        result = row["status"] == OK and f"{row['ms']:.2f} ms"
    elif "kind" in row:
        name, result = (
            f"{ALL_SYSTEMS[row['system']]}, {row['kind']}, {row['precision']}, {row['size']}",
            row["status"] == OK and "done",
        )
    elif "system" in row:
        work = row["task"] if "task" in row else f"{row['max_tokens']:,} tokens"
        system = row["system"] if "task" in row else ALL_SYSTEMS[row["system"]]
        name = f"{system}, {row['model']}, {row['precision']}, {work}"
        name += "" if row.get("recipe", UNMODIFIED) == UNMODIFIED else f", {row['recipe']}"
        result = row["status"] == OK and f"{row['words_per_second']:,.0f} words/s"
    else:
        name = f"{row['kernel']}, {row['precision']}, {'×'.join(map(str, row['sizes']))}"
        result = row["status"] == OK and f"{row['forward']['lsaccel_us']:,.1f} µs forward"
    return f"{name}: {result or row['status']}" + (f" ({row['error']})" if row["status"] == FAILED else "")
