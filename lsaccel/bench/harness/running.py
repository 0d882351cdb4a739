"""Measures a list of tasks, and saves the results after each. This process imports no framework."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lsaccel.bench.harness import turn
from lsaccel.bench.harness.workers import FAILED, OK, Task, WorkerPool
from lsaccel.bench.report import results as files
from lsaccel.errors import UserError
from lsaccel.text.progress import remark

_GIB_FOR_A_LANE = 5  # of the card, on average


def describe_machine(pool: WorkerPool) -> dict[str, Any]:
    ((_, outcome),) = pool.run([Task("", {}, "lsaccel.bench.harness.machine:describe")])
    if outcome.pop("status") != OK:
        raise UserError(f"PyTorch cannot start: {outcome['error']}. `lsaccel doctor` may say why")
    return outcome


def run_tasks(
    pool: WorkerPool, machine: dict[str, Any], tasks: Sequence[Task], command: str, output: Path, deadline: float
) -> files.Results:
    """Under torchrun every rank calls this, the cells run one after another, and only the first rank writes."""
    (rank, ranks), gib = turn.launched_ranks(), machine.get("memory_bytes", math.inf) / (1 << 30)
    lanes = 1 if ranks > 1 else int(max(1, min(machine["cores"], gib / _GIB_FOR_A_LANE)))
    tasks = [task for task in tasks if task.all_ranks or rank == 0]
    with contextlib.ExitStack() as stack:
        sensors = None
        if machine["gpus"]:
            from lsaccel.bench.harness.sensors import Sensors

            sensors = Sensors(machine.pop("uuid"))
            machine["driver"] = sensors.driver
            stack.enter_context(sensors.watching())
        results, began = files.new_results(command, machine), time.monotonic()
        outcomes = stack.enter_context(contextlib.closing(pool.run(tasks, lanes, gib, deadline)))
        for done, (task, outcome) in enumerate(outcomes, 1):
            spans, details = outcome.pop("timed_spans", ()), outcome.pop("details", "")
            rows = results[task.section]
            rows.append({**task.key, **outcome, "card": sensors and sensors.during(spans), "run": 0})
            keys = [each.key for each in tasks if each.section == task.section]
            rows.sort(key=lambda row: next(place for place, key in enumerate(keys) if key.items() <= row.items()))
            if rank == 0:
                files.save(results, output)
                name = ", ".join(str(value) for field, value in task.key.items() if field != "corpus")
                remark(f"[{done}/{len(tasks)}, {time.monotonic() - began:.0f} s] {name}: {outcome['status']}")
            if outcome["status"] == FAILED:
                remark(f"{outcome['error']}\n{details}")
            if task.all_ranks and outcome["status"] != OK:  # the other ranks would wait for this one
                raise UserError(f"rank {rank} could not finish a cell ({outcome['status']}). {output} has the rest")
    return results
