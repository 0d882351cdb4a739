"""Workers: who runs when, and what a failure costs."""

import itertools
import os
import signal
import threading
import time

import pytest

from lsaccel.bench.harness.workers import Task, WorkerPool, _Worker
from lsaccel.errors import UserError


def outcomes(folder, function, *specs, **limits):
    tasks = [Task("", {"place": i}, f"tests.bench.bench_tasks:{function}", spec) for i, spec in enumerate(specs)]
    found = {task.key["place"]: row for task, row in WorkerPool(folder).run(tasks, **limits)}
    return [found[place] for place in range(len(specs))]


def test_the_others_stand_still_during_a_turn_and_all_are_gone_afterwards(tmp_path):
    rows = outcomes(tmp_path, "look_at_the_others", 1, 1, 1, lanes=3)
    assert {state for row in rows for state in row["others"]} == {"T"}
    for row in rows:
        with pytest.raises(ProcessLookupError):
            os.kill(row["pid"], 0)


def test_a_turn_waits_for_a_worker_that_is_slow_to_stop(tmp_path, monkeypatch):
    tell = _Worker.tell

    def tell_as_on_a_busy_machine(worker, number):
        if number == signal.SIGSTOP:
            threading.Timer(0.3, tell, (worker, number)).start()
        else:
            tell(worker, number)

    monkeypatch.setattr(_Worker, "tell", tell_as_on_a_busy_machine)
    rows = outcomes(tmp_path, "look_at_the_others", 1, 1, 1, lanes=3)
    assert {state for row in rows for state in row["others"]} == {"T"}


def test_claims_that_do_not_fit_together_wait_and_one_that_never_fits_runs_alone(tmp_path):
    rows = outcomes(tmp_path, "look_at_the_others", 6, 6, 99, lanes=3, gib=10)
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(sorted(row["held"] for row in rows)))


def test_a_failure_costs_one_cell_and_a_lack_of_memory_is_tried_again_alone(tmp_path):
    rows = outcomes(tmp_path, "fail", "die", "run out", "run out once", "raise", "", lanes=2)
    assert [row["status"] for row in rows] == ["failed", "out of memory", "ok", "failed", "ok"]
    assert "SIGKILL" in rows[0]["error"] and "last words" in rows[0]["details"]
    assert rows[3]["error"] == "KeyError: 'bug'" and "Traceback" in rows[3]["details"]


def test_what_is_not_done_by_the_deadline_is_listed(tmp_path):
    rows = outcomes(tmp_path, "fail", "hang", "", deadline=time.monotonic() + 0.2)
    assert [row["status"] for row in rows] == ["out of time"] * 2


def test_a_users_mistake_ends_the_run(tmp_path):
    with pytest.raises(UserError, match="bad corpus"):
        outcomes(tmp_path, "fail", "refuse", "")
