"""Writing and replacing large files without waiting for more than is needed."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator

_MOST_HANDLES = 16
_LIBC = ctypes.CDLL(None)


def write(path: str, chunks: Iterable[memoryview], flushed: bool) -> None:
    with open(path, "wb", buffering=0) as file:  # a forked data loader must inherit no buffered bytes
        for chunk in chunks:
            start, rest = file.tell(), chunk
            _allocate(file.fileno(), start, len(chunk))
            while rest:
                rest = rest[file.write(rest) :]
            if flushed and sys.platform == "linux":  # sends this chunk to the disk while the next is written
                os.posix_fadvise(file.fileno(), start, len(chunk), os.POSIX_FADV_DONTNEED)
    if flushed:
        flush(path)


def _allocate(descriptor: int, start: int, size: int) -> None:
    """ext4 flushes a file as it is renamed over another, if any of its blocks is still to be allocated.

    This is only a hint, so it may fail. `os.posix_fallocate` would then write to every block.
    """
    if sys.platform == "linux":
        _LIBC.fallocate(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(size))


def flush(path: str) -> None:
    """Returns once a file, or the names in a folder, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such operation
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def freeing_later(paths: Iterable[str]) -> Iterator[None]:
    """Freeing a large file's blocks is slow, and happens when its last handle closes. Another thread closes these."""
    handles = contextlib.ExitStack()
    for path in itertools.islice(paths, _MOST_HANDLES):
        with contextlib.suppress(OSError):
            handles.enter_context(open(path, "rb"))  # noqa: SIM115
    try:
        yield
    finally:
        threading.Thread(target=handles.close).start()
