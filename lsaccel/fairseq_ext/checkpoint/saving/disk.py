"""Writing and replacing large files without waiting for more than is needed."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator

from lsaccel_startup import durable

_MOST_HANDLES = 16


def write(path: str, chunks: Iterable[memoryview]) -> None:
    """Returns once the file is on the disk."""
    with open(path, "wb", buffering=0) as file:  # a forked data loader must inherit no buffered bytes
        for chunk in chunks:
            start, rest = file.tell(), chunk
            while rest:
                rest = rest[file.write(rest) :]
            if sys.platform == "linux":  # sends this chunk to the disk while the next is written
                os.posix_fadvise(file.fileno(), start, len(chunk), os.POSIX_FADV_DONTNEED)
    durable.flush(path)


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
