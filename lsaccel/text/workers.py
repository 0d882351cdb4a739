"""Run a function over a stream of jobs on all cores, in order, holding only a few jobs at a time."""

import collections
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from lsaccel.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")

# Each worker takes memory, and more than this many would only wait for the disk.
_MOST_WORKERS = 16
# Fewer jobs are done sooner than workers are started.
_FEWEST_JOBS = 4

_function: Callable[[Any], Any]  # set in each worker


def default_workers() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def map_in_workers(function: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Iterator[Result]:
    """The workers are forked, so `function` is not pickled, and `hash` gives the same values in all of them."""
    jobs = iter(jobs)
    first = list(itertools.islice(jobs, _FEWEST_JOBS))
    if workers == 1 or len(first) < _FEWEST_JOBS:
        yield from map(function, itertools.chain(first, jobs))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,))
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for job in itertools.chain(first, jobs):
            pending.append(pool.submit(_run, job))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor:
        raise UserError("a worker process was killed, perhaps for lack of memory. Lower --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker that outlived a killed parent would hold its lock on the output folder for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(job: Any) -> Any:
    return _function(job)
