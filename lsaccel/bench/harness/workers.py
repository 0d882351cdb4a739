"""Runs each cell in a process of its own, so that it owes nothing to another, and a crash costs one cell.

Building, compiling and warming up take far longer than timing does. So the workers do them side by side, as far as the
cores and the card's memory allow. When one calls `turn.take`, all the others are paused until it has finished.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import multiprocessing
import os
import pkgutil
import re
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from lsaccel.bench.harness import turn
from lsaccel.errors import UserError

OK, OUT_OF_MEMORY, FAILED, OUT_OF_TIME = "ok", "out of memory", "failed", "out of time"
LONGEST_TURN = 1800.0  # seconds, after which a worker is taken to hang
_DONE, _REFUSED = "done", "refused"
_OUT_OF_MEMORY_SIGNS = ("out of memory", "ALLOC_FAILED", "OUT_OF_MEMORY", "can't allocate memory")
_LOG_TAIL = 2000
_CONTEXT_GIB = 0.8  # of the card, for each worker's CUDA context and libraries
_DRAINING = 0.1  # seconds for the card to finish what the paused workers had queued
_LONGEST_STOPPING = 10.0  # seconds, after which a worker that has yet to stop is asleep in the kernel and uses no core

Outcome = dict[str, Any]  # `status`, then what the task's function returned, or `error` and `details`


class Task(NamedTuple):
    section: str  # of the results file
    key: dict[str, Any]  # what tells this cell from the others in that section
    function: str  # "module:name", which takes `spec` and returns the figures
    spec: Any = None
    all_ranks: bool = False  # under torchrun, the other tasks are left to the first rank
    alone: bool = False  # it starts once all earlier tasks have ended, and nothing runs beside it


@dataclasses.dataclass
class _Worker:
    position: int
    process: BaseProcess
    connection: Connection
    folder: Path
    alone: bool
    gib: float = 0.0  # set aside for it
    request: tuple[str, Any] = ("", None)  # not yet answered

    def answer(self, value: object = None) -> None:
        self.request = ("", None)
        with contextlib.suppress(ConnectionError):  # `listen` reports the death
            self.connection.send(value)

    def listen(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connection.poll():
                self.request = self.connection.recv()
                return
        self.process.join()
        code, log = self.process.exitcode or 0, self.folder / "log"
        how = f"exit status {code}" if code >= 0 else signal.Signals(-code).name
        details = log.read_text(errors="replace")[-_LOG_TAIL:] if log.exists() else ""
        self.request = _DONE, {"status": FAILED, "error": f"the worker ended with {how}", "details": details}

    def ends(self) -> list[Any]:
        return [self.connection, self.process.sentinel]  # a dead worker's data loader may keep its pipe open

    def tell(self, number: signal.Signals) -> None:
        """Signals the worker with its data loaders and compilers. A new one may have no group yet."""
        for send in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                send(self.process.pid or 0, number)

    def pause(self) -> None:
        """Returns once the worker stands still. A signal acts only when its process is next given a core."""
        self.tell(signal.SIGSTOP)
        status, deadline = Path(f"/proc/{self.process.pid}/status"), time.monotonic() + _LONGEST_STOPPING
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # `listen` reports the death
            while not re.search(rb"State:\s+[TtZ]", status.read_bytes()) and time.monotonic() < deadline:
                time.sleep(0.001)

    def stop(self) -> None:
        self.tell(signal.SIGKILL)
        self.process.join()
        self.connection.close()


class WorkerPool:
    def __init__(self, scratch: Path, preload: Sequence[str] = ()) -> None:
        """Workers are forked from a process that has imported `preload`, so that none of them pays for that."""
        self._scratch, self._context = scratch, multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["lsaccel.bench.harness.preload", *preload])
        self._workers: list[_Worker] = []

    def run(
        self, tasks: Sequence[Task], lanes: int = 1, gib: float = math.inf, deadline: float = math.inf
    ) -> Generator[tuple[Task, Outcome], None, None]:
        """Yields the outcomes as they come. Up to `lanes` workers share `gib`, and earlier tasks go first."""
        waiting = [(position, task.alone or lanes == 1) for position, task in enumerate(tasks)]
        try:
            while (waiting or self._workers) and time.monotonic() < deadline:
                while waiting and self._has_room(lanes, alone=waiting[0][1]):
                    self._start(tasks[waiting[0][0]], *waiting.pop(0))
                self._grant_memory(gib)
                self._listen(self._workers, deadline)
                self._give_turns(deadline)
                for worker in [worker for worker in self._workers if worker.request[0] == _DONE]:
                    self._workers.remove(worker)
                    worker.stop()
                    outcome = worker.request[1]
                    if outcome["status"] == _REFUSED:
                        raise UserError(outcome["error"])
                    if outcome["status"] == OUT_OF_MEMORY and not worker.alone:  # the others may have held it
                        waiting.append((worker.position, True))
                    else:
                        yield tasks[worker.position], outcome
            for position in sorted([*(worker.position for worker in self._workers), *dict(waiting)]):
                yield tasks[position], {"status": OUT_OF_TIME}
        finally:
            for worker in self._workers:
                worker.tell(signal.SIGKILL)
            while self._workers:
                self._workers.pop().stop()

    def _has_room(self, lanes: int, alone: bool) -> bool:
        return not self._workers or not (alone or self._workers[0].alone or len(self._workers) >= lanes)

    def _start(self, task: Task, position: int, alone: bool) -> None:
        folder, (near, far) = Path(tempfile.mkdtemp(dir=self._scratch)), self._context.Pipe()
        process = self._context.Process(target=_serve, args=(task, far, folder))
        process.start()
        far.close()
        self._workers.append(_Worker(position, process, near, folder, alone))

    def _grant_memory(self, gib: float) -> None:
        for worker in (worker for worker in self._workers if worker.request[0] == turn.CLAIM):
            held = sum(other.gib for other in self._workers if other.request[0] != turn.CLAIM)
            if held and held + worker.request[1] + _CONTEXT_GIB * len(self._workers) > gib:
                return
            worker.gib = worker.request[1]
            worker.answer()

    def _listen(self, workers: Sequence[_Worker], deadline: float) -> None:
        timeout = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
        ready = wait([end for worker in workers for end in worker.ends()], timeout)
        for worker in workers:
            if any(end in ready for end in worker.ends()):
                worker.listen()

    def _give_turns(self, deadline: float) -> None:
        if not (takers := [worker for worker in self._workers if worker.request[0] == turn.TAKE]):
            return
        for worker in self._workers:
            worker.pause()
        time.sleep(_DRAINING * (len(self._workers) > 1))
        for worker in takers:
            worker.tell(signal.SIGCONT)
            worker.answer([other.process.pid for other in self._workers if other is not worker])
            self._listen([worker], min(deadline, time.monotonic() + LONGEST_TURN))
            if worker.request[0] != _DONE:
                worker.request = _DONE, {"status": OUT_OF_TIME}
            worker.pause()  # freeing its memory now would disturb the next turn
        for worker in self._workers:
            worker.tell(signal.SIGKILL if worker in takers else signal.SIGCONT)


def _serve(task: Task, connection: Connection, folder: Path) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.chdir(folder)
    with open("log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    multiprocessing.set_start_method("fork", force=True)  # for data loaders, as in a user's run
    turn.connection = connection
    try:
        if task.all_ranks:
            pkgutil.resolve_name("lsaccel.bench.harness.timing:join_ranks")(repr(task.key))
        else:
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # the toolkits would look for the other ranks
                os.environ.pop(name, None)
        outcome = {"status": OK, **pkgutil.resolve_name(task.function)(task.spec)}
    except UserError as error:
        outcome = {"status": _REFUSED, "error": str(error)}
    except Exception as error:
        lacks_memory = isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
        outcome = {"status": OUT_OF_MEMORY if lacks_memory else FAILED, "details": traceback.format_exc()}
        outcome["error"] = f"{type(error).__name__}: {error}".splitlines()[0]
    connection.send((_DONE, outcome))
    signal.pause()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    for group in (*(turn.paused or ()), 0):  # a paused worker cannot notice it
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
