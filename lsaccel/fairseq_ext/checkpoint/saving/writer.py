"""Writes one snapshot at a time to its files, on other threads than the one that trains."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.saving import disk
from lsaccel.fairseq_ext.checkpoint.saving.plan import Plan
from lsaccel.fairseq_ext.checkpoint.saving.snapshot import Snapshot
from lsaccel_startup import durable

_CHECKSUM_THREADS = 4  # enough to stay ahead of the writes


class Writer:
    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._pending: Future[None] | None = None
        self._lock: object = None

    def start(self, state: object, plan: Plan, on_success: Callable[[], None], lock: object = None) -> None:
        """Waits for the previous save, copies `state`, and returns. `lock` is kept until the files are written."""
        self.wait()
        self._snapshot.take(state)
        thread = ThreadPoolExecutor(1, "lsaccel-checkpoint")
        self._pending, self._lock = thread.submit(_save, self._snapshot, plan, on_success), lock
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the last save is complete, or raises what made it fail."""
        if self._pending is not None:
            error = self._pending.exception()  # after Ctrl-C here, the save is still pending
            self._pending = self._lock = None
            if error is not None:
                raise error

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()


def _save(snapshot: Snapshot, plan: Plan, on_success: Callable[[], None]) -> None:
    """Nothing is replaced until every copy is on the disk, and nothing is removed until they all have their names."""
    try:
        # A file system takes one writer for each file, so the copies are all written from memory, side by side.
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as checksums, ThreadPoolExecutor(len(plan.paths)) as files:
            content = snapshot.content(checksums)
            list(files.map(lambda path: _write(path, content), plan.paths))
        with disk.freeing_later(plan.paths):
            for path in plan.paths:
                with _saving(path):
                    durable.replace(_partial(path), path)
    finally:
        for path in plan.paths:
            with contextlib.suppress(OSError):
                os.remove(_partial(path))
    with disk.freeing_later(outdated := list(plan.outdated())):
        for path in outdated:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
    on_success()


def _partial(path: str) -> str:
    return f"{path}.tmp"


def _write(path: str, content: Sequence[Future[memoryview]]) -> None:
    with _saving(path):
        disk.write(_partial(path), (chunk.result() for chunk in content))


@contextlib.contextmanager
def _saving(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror or error}. The earlier checkpoints are whole. "
            "Mend that, and run the same command again to resume."
        ) from None
