"""Refuses a run whose checkpoints would be mixed with those of a run that is still going."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

from fairseq.dataclass.configs import CheckpointConfig
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from lsaccel.errors import UserError

logger = logging.getLogger("lsaccel")


class FolderLock:
    """Lasts as long as this object. Data loaders do not inherit a POSIX lock, so it ends with a killed run."""

    def __init__(self, path: str) -> None:
        descriptor, folder = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), os.path.dirname(path)
        weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another run is saving its checkpoints in {folder}. Stop it, or give this one another --save-dir."
                ) from None
            logger.warning("%s cannot be locked against a second run: %s", folder, error.strerror)


# Closing any descriptor of a file ends the process's lock on it, so the trainers of one process share theirs.
_LOCKS: weakref.WeakValueDictionary[str, FolderLock] = weakref.WeakValueDictionary()


def lock_of(trainer: Trainer) -> FolderLock | None:
    return vars(trainer).get("_lsaccel_lock")


def wrap_load_checkpoint(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    def load_checkpoint(cfg: CheckpointConfig, trainer: Trainer, **options: Any) -> Any:
        saves = not cfg.no_save and trainer.should_save_checkpoint_on_current_rank
        if saves and not PathManager.path_requires_pathmanager(cfg.save_dir):
            os.makedirs(cfg.save_dir, exist_ok=True)
            path = os.path.join(os.path.realpath(cfg.save_dir), f".checkpoint{trainer.checkpoint_suffix}.lock")
            trainer._lsaccel_lock = _LOCKS[path] = _LOCKS.get(path) or FolderLock(path)
        return stock_load(cfg, trainer, **options)

    return load_checkpoint
