"""Runs measurements in worker processes: all set up side by side, then one at a time measures while the rest sleep.

A task names a module with `rehearse(spec)`, which compiles what it can, and `measure(spec) -> dict`.
A worker that fails is replaced, so that a crash or a lack of memory costs one cell.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from lsaccel.errors import UserError

OK, OUT_OF_MEMORY, FAILED = "ok", "out of memory", "failed"
_REFUSED = "refused"
_OUT_OF_MEMORY_SIGNS = ("out of memory", "ALLOC_FAILED", "OUT_OF_MEMORY", "can't allocate memory")
_LOG_TAIL = 2000

Outcome = dict[str, Any]  # `status`, then what `measure` returned, or `error` and `details`


class Task(NamedTuple):
    worker: str  # tasks that name the same worker share a process, and what it has compiled
    module: str
    spec: Any
    ranks: int = 1


class WorkerPool:
    def __init__(self, scratch: Path, remark: Callable[[str], None]) -> None:
        self._scratch, self._remark = scratch, remark
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["lsaccel.bench.harness.preload"])

    def describe_machine(self) -> dict[str, Any]:
        ((_, outcome),) = self.run([Task("machine", "lsaccel.bench.harness.machine", None)])
        if outcome.pop("status") != OK:
            raise UserError(f"PyTorch cannot start: {outcome['error']}. `lsaccel doctor` may say why")
        del outcome["set_up_seconds"]
        return outcome

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Outcome], None, None]:
        """Yields each task's position and outcome, in order."""
        workers: dict[str, _Worker] = {}
        try:
            set_up = self._rehearse(tasks, workers)
            for position, task in enumerate(tasks):
                if task.worker not in workers:
                    workers[task.worker] = _Worker(self._context, self._scratch, task.ranks)
                workers[task.worker].send("measure", task)
                outcome = workers[task.worker].receive()
                if outcome["status"] != OK or all(later.worker != task.worker for later in tasks[position + 1 :]):
                    workers.pop(task.worker).stop()
                yield position, outcome | {"set_up_seconds": set_up.get(position, 0.0)}
        finally:
            for worker in workers.values():
                worker.stop()

    def _rehearse(self, tasks: Sequence[Task], workers: dict[str, _Worker]) -> dict[int, float]:
        waiting: dict[str, list[int]] = {}
        for position, task in enumerate(tasks):
            waiting.setdefault(task.worker, []).append(position)
        for name, positions in waiting.items():
            workers[name] = _Worker(self._context, self._scratch, tasks[positions[0]].ranks)
            workers[name].send("rehearse", tasks[positions[0]])
        seconds = {}
        while waiting:
            ready = wait([end for name in waiting for end in workers[name].connections])
            name = next(name for name in waiting if ready[0] in workers[name].connections)
            outcome = workers[name].receive()
            seconds[waiting[name].pop(0)] = outcome.get("seconds", 0.0)
            if outcome["status"] != OK:  # it may only have lacked the memory that the others held
                self._remark(f"{name} will set up again in its turn: {outcome['error']}")
                workers.pop(name).stop()
                del waiting[name]
            elif waiting[name]:
                workers[name].send("rehearse", tasks[waiting[name][0]])
            else:
                del waiting[name]
        return seconds


class _Worker:
    """One process for each rank."""

    def __init__(self, context: Any, scratch: Path, ranks: int) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self.connections: list[Connection] = []
        self._processes = []
        for rank in range(ranks):
            near, far = context.Pipe()
            process = context.Process(target=_serve, args=(far, self._folder, rank, ranks))
            process.start()
            far.close()
            self.connections.append(near)
            self._processes.append(process)

    def send(self, action: str, task: Task) -> None:
        for connection in self.connections:
            with contextlib.suppress(ConnectionError):  # `receive` reports the death
                connection.send((action, task))

    def receive(self) -> Outcome:
        """Rank 0's outcome, or the first failure: the other ranks would wait for that one for ever."""
        outcomes: dict[int, Outcome] = {}
        while pending := [rank for rank in range(len(self._processes)) if rank not in outcomes]:
            # A dead worker's data loader may keep its pipe open.
            ends = {end: rank for rank in pending for end in (self.connections[rank], self._processes[rank].sentinel)}
            rank = ends[wait(list(ends))[0]]
            outcomes[rank] = outcome = self._read(rank)
            if outcome["status"] == _REFUSED:
                raise UserError(outcome["error"])
            if outcome["status"] != OK:
                return outcome
        return outcomes[0]

    def _read(self, rank: int) -> Outcome:
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connections[rank].poll():
                return self.connections[rank].recv()
        process, log = self._processes[rank], self._folder / f"{rank}.log"
        process.join()
        how = f"exit status {process.exitcode}" if process.exitcode >= 0 else signal.Signals(-process.exitcode).name
        details = log.read_text(errors="replace")[-_LOG_TAIL:] if log.exists() else ""
        return {"status": FAILED, "error": f"the worker ended with {how}", "details": details}

    def stop(self) -> None:
        for process, connection in zip(self._processes, self.connections, strict=True):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its data loaders and compilers
            process.kill()
            process.join()
            connection.close()


def _serve(connection: Connection, folder: Path, rank: int, ranks: int) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.chdir(folder)
    with open(f"{rank}.log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    multiprocessing.set_start_method("fork", force=True)  # for data loaders, as under fairseq-train
    joined = ranks == 1
    while True:
        action, task = connection.recv()
        began = time.perf_counter()
        try:
            if not joined:
                importlib.import_module("lsaccel.bench.harness.timing").join_ranks(rank, ranks, folder / "ranks")
                joined = True
            result = getattr(importlib.import_module(task.module), action)(task.spec)
            connection.send({"status": OK, **(result or {"seconds": time.perf_counter() - began})})
        except Exception as error:
            connection.send(_failure(error))
        sys.stdout.flush()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _failure(error: Exception) -> Outcome:
    if isinstance(error, UserError):
        return {"status": _REFUSED, "error": str(error)}
    lacks_memory = isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return {"status": OUT_OF_MEMORY if lacks_memory else FAILED, "error": summary, "details": traceback.format_exc()}
