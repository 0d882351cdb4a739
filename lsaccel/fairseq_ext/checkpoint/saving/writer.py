"""Copies the training state to host memory, and writes it to its files on another thread than the one that trains."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from fairseq import utils

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.saving.plan import Plan
from lsaccel_startup import durable


def snapshot(state: object) -> object:
    """A copy of `state` on the host. As in stock's checkpoints, 16-bit tensors are widened."""
    copies: dict[int, Any] = {}
    devices = set()

    def copy_tensor(tensor: torch.Tensor) -> None:
        if id(tensor) not in copies:
            dtype = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
            copies[id(tensor)] = tensor.detach().to("cpu", dtype, non_blocking=True, copy=True)  # in pinned memory
            devices.add(tensor.device)

    utils.apply_to_sample(copy_tensor, [state])
    result = copy.deepcopy(state, copies)
    for device in devices - {torch.device("cpu")}:
        torch.cuda.current_stream(device).synchronize()
    return result


class Writer:
    """Makes one save at a time."""

    def __init__(self) -> None:
        self._pending: Future[None] | None = None
        self._held: object = None

    def start(self, state: object, plan: Plan, on_success: Callable[[], None], lock: object = None) -> None:
        """Waits for the previous save, copies `state`, and returns. `lock` is kept until the files are written."""
        self.wait()
        copied = snapshot(state)
        self._held = copied, lock  # freeing pinned memory is a CUDA call, which belongs on the training thread
        thread = ThreadPoolExecutor(1, "lsaccel-checkpoint")
        self._pending = thread.submit(_save, copied, plan, on_success)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the last save is complete, or raises what made it fail."""
        if self._pending is not None:
            error = self._pending.exception()  # after Ctrl-C here, the save is still pending
            self._pending = self._held = None
            if error is not None:
                raise error

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()


def _save(state: object, plan: Plan, on_success: Callable[[], None]) -> None:
    """Nothing is replaced until every copy is on the disk, and nothing is removed until they all have their names."""
    first = plan.paths[0]
    try:
        _write(state, first)
        with ThreadPoolExecutor(len(plan.paths)) as copiers:
            list(copiers.map(lambda path: _complete(first, path), plan.paths))
        for path in plan.paths:
            with _saving(path):
                durable.replace(_partial(path), path)
    finally:
        for path in plan.paths:
            with contextlib.suppress(OSError):
                os.remove(_partial(path))
    for path in list(plan.outdated()):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
    on_success()


def _partial(path: str) -> str:
    return f"{path}.tmp"


def _write(state: object, path: str) -> None:
    with _saving(path), open(_partial(path), "wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            # After a failed write torch cannot end its archive either, and reports only that.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def _complete(first: str, path: str) -> None:
    with _saving(path):
        if path != first:
            shutil.copyfile(_partial(first), _partial(path))
        durable.flush(_partial(path))


@contextlib.contextmanager
def _saving(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror or error}. The earlier checkpoints are whole. "
            "Mend that, and run the same command again to resume."
        ) from None
