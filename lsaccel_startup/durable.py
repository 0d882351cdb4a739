"""Putting a file in another's place so that a power cut leaves one of the two whole."""

from __future__ import annotations

import errno
import os


def flush(path: str | os.PathLike[str]) -> None:
    """Returns once a file, or the names in a folder, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such operation
            raise
    finally:
        os.close(descriptor)


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """`os.replace`, after the file's content has reached the disk. Returns once its new name has too."""
    flush(source)
    os.replace(source, target)
    flush(os.path.dirname(os.path.abspath(target)))
