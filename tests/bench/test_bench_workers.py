"""Workers: who runs when, and what a failure costs."""

import itertools
import os

import pytest

from lsaccel.bench.harness.running import plan_tasks
from lsaccel.bench.harness.workers import Task, WorkerPool
from lsaccel.bench.kernels.grid import kernel_cells
from lsaccel.bench.training.workload import SYSTEMS, Cell, find_model
from lsaccel.errors import UserError


def outcomes(folder, *tasks, remark=print, ranks=1):
    tasks = [Task(worker, "tests.bench.bench_tasks", spec, ranks) for worker, spec in tasks]
    return [outcome for _, outcome in WorkerPool(folder, remark).run(tasks)]


def test_nothing_is_measured_until_all_have_set_up_and_then_one_at_a_time(tmp_path):
    rows = outcomes(tmp_path, ("a", ""), ("b", ""), ("a", ""), ("c", ""))
    assert rows[0]["pid"] == rows[2]["pid"] and len({row["pid"] for row in rows}) == 3
    assert [len(row["rehearsed"]) for row in rows] == [2, 1, 2, 1]
    assert max(time for row in rows for time in row["rehearsed"]) <= rows[0]["span"][0]
    assert all(first["span"][1] <= second["span"][0] for first, second in itertools.pairwise(rows))
    for row in rows:
        with pytest.raises(ProcessLookupError):
            os.kill(row["pid"], 0)


def test_a_failure_costs_one_cell(tmp_path):
    rows = outcomes(tmp_path, *(("a", spec) for spec in ("", "die", "run out", "raise", "")))
    assert [row["status"] for row in rows] == ["ok", "failed", "out of memory", "failed", "ok"]
    assert "SIGKILL" in rows[1]["error"] and "last words" in rows[1]["details"]
    assert rows[3]["error"] == "KeyError: 'bug'" and "Traceback" in rows[3]["details"]
    assert rows[0]["pid"] != rows[4]["pid"]


def test_a_failed_rehearsal_is_reported_and_costs_no_cell(tmp_path):
    remarks = []
    (row,) = outcomes(tmp_path, ("a", "fail in rehearsal"), remark=remarks.append)
    assert row["status"] == "ok" and "no room yet" in remarks[0]


def test_no_rank_is_waited_for_after_another_has_failed(tmp_path):
    (row,) = outcomes(tmp_path, ("a", "one rank fails"), ranks=2)
    assert row["status"] == "failed"


def test_a_users_mistake_ends_the_run(tmp_path):
    with pytest.raises(UserError, match="bad corpus"):
        outcomes(tmp_path, ("a", "refuse"), ("a", ""))


def test_systems_never_share_a_process_and_depths_share_compiled_code(tmp_path):
    cells = [
        Cell(system, find_model(model), tokens, tmp_path, 100, world_size=2)
        for model in ("6e6d", "24e24d")
        for tokens in (512, 1024, 2048)
        for system in SYSTEMS
    ]
    tasks = plan_tasks(cells, lanes=2)
    workers = {system: [task.worker for task in tasks if task.spec.system == system] for system in SYSTEMS}
    assert [len(set(each)) for each in workers.values()] == [1, 1, 2, 1, 1]
    assert len({task.worker for task in tasks}) == 6
    assert workers["pytorch"][:3] == workers["pytorch"][3:]
    assert [task.ranks for task in tasks[:5]] == [2, 2, 1, 2, 1]
    assert len({task.worker for task in plan_tasks(kernel_cells(["dropout"], None, False), lanes=4)}) == 4
