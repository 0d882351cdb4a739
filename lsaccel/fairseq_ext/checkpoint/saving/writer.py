"""Writes one snapshot at a time to its files, on other threads than the one that trains."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.saving.plan import Plan
from lsaccel.fairseq_ext.checkpoint.saving.snapshot import Snapshot

_THREADS = 8


class Writer:
    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._pending: Future[None] | None = None

    def start(self, state: object, plan: Plan, on_success: Callable[[], None]) -> None:
        """Waits for the previous save, copies `state`, and returns while the files are being written."""
        self.wait()
        self._snapshot.take(state)
        thread = ThreadPoolExecutor(1, "lsaccel-checkpoint")
        self._pending = thread.submit(self._save, plan, on_success)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the last save is complete, or raises what made it fail."""
        if self._pending is not None:
            error = self._pending.exception()  # after Ctrl-C here, the save is still pending
            self._pending = None
            if error is not None:
                raise error

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def _save(self, plan: Plan, on_success: Callable[[], None]) -> None:
        try:
            with ThreadPoolExecutor(_THREADS, "lsaccel-checkpoint") as pool:
                content = self._snapshot.content(pool)
                # A file system takes one writer for each file, so the copies are all written from memory at once.
                list(pool.map(lambda path: _write(path, content), plan.paths))
            for path in plan.paths:
                with _saving(path):
                    os.replace(_partial(path), path)
        finally:
            for path in plan.paths:
                with contextlib.suppress(OSError):
                    os.remove(_partial(path))
        _prune(plan)
        on_success()


def _partial(path: str) -> str:
    return f"{path}.tmp"


def _write(path: str, content: Sequence[memoryview]) -> None:
    with _saving(path), open(_partial(path), "wb") as file:
        file.writelines(content)


def _prune(plan: Plan) -> None:
    """Old files go only once a new one would survive a power cut."""
    outdated = list(plan.outdated())
    if outdated:
        for path in (plan.paths[-1], plan.folder):
            with _saving(path):
                _flush(path)
    for path in outdated:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _saving(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror or error}. The earlier checkpoints are whole. "
            "Mend that, and run the same command again to resume."
        ) from None
