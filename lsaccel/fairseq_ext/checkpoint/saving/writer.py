"""Writes one snapshot at a time to its files, on other threads than the one that trains.

Disks are slower than small epochs, so a save waits for only one of its copies to reach the disk: the last, from which
a run resumes. Until then it replaces and removes nothing. The system writes out the other copies in its own time.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.saving import disk
from lsaccel.fairseq_ext.checkpoint.saving.plan import Plan
from lsaccel.fairseq_ext.checkpoint.saving.snapshot import Snapshot

_CHECKSUM_THREADS = 4  # enough to stay ahead of the writes


class Writer:
    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._pending: Future[None] | None = None
        self._unflushed: set[str] = set()  # copies that took an older checkpoint's place, such as checkpoint_best.pt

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
            self._write_copies(plan.paths)
            # The flushed copy of the previous save is about to go, so what stays of that save must be flushed.
            for path in self._unflushed - set(plan.paths):
                with _saving(path), contextlib.suppress(FileNotFoundError):
                    disk.flush(path)
            self._unflushed = set(filter(os.path.exists, plan.paths[:-1]))
            with disk.freeing_later(plan.paths):
                for path in plan.paths:
                    with _saving(path):
                        os.replace(_partial(path), path)
        finally:
            for path in plan.paths:
                with contextlib.suppress(OSError):
                    os.remove(_partial(path))
        _prune(plan)
        on_success()

    def _write_copies(self, paths: Sequence[str]) -> None:
        # A file system takes one writer for each file, so the copies are all written from memory, side by side.
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as checksums, ThreadPoolExecutor(len(paths)) as files:
            content = self._snapshot.content(checksums)
            list(files.map(lambda path: _write(path, content, path == paths[-1]), paths))


def _partial(path: str) -> str:
    return f"{path}.tmp"


def _write(path: str, content: Sequence[Future[memoryview]], flushed: bool) -> None:
    with _saving(path):
        disk.write(_partial(path), (chunk.result() for chunk in content), flushed)


def _prune(plan: Plan) -> None:
    outdated = list(plan.outdated())
    if outdated:
        with _saving(plan.folder):
            disk.flush(plan.folder)  # the new names
    with disk.freeing_later(outdated):
        for path in outdated:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)


@contextlib.contextmanager
def _saving(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror or error}. The earlier checkpoints are whole. "
            "Mend that, and run the same command again to resume."
        ) from None
