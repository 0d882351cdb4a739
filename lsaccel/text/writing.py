"""Write a file or a folder whole or not at all."""

import contextlib
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from lsaccel.errors import UserError

_SCRATCH = ".lsaccel-prepare-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes take the place of `path` only if the block succeeds."""
    # A pipe or a device cannot be replaced, and nor can the file that a shell opened as /dev/stdout.
    if (path.exists() and not path.is_file()) or path.parent in (Path("/dev"), Path("/dev/fd")):
        with open(path, "wb") as stream:
            yield stream
        return
    target = path.resolve()
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise UserError(f"cannot write {path}: it or its folder is read-only")
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as stream:
            if target.exists():
                shutil.copymode(target, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, whose files reach `destination` only if the block succeeds."""
    if destination.exists() and (
        not destination.is_dir() or any(not path.name.startswith(_SCRATCH) for path in destination.iterdir())
    ):
        # Checkpoints trained on an earlier folder are useless without its vocabulary.
        raise UserError(f"{destination} already exists and is not an empty folder. Remove it, or choose another")
    destination = destination.resolve()
    nearest = next(path for path in (destination, *destination.parents) if path.exists())
    # The name follows from the destination, so that a rerun finds and clears what a killed run left.
    scratch = nearest / f"{_SCRATCH}{zlib.crc32(bytes(destination)):08x}"
    lock = FileLock(scratch / "lock")
    try:
        scratch.mkdir(exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another run is writing {destination}. Wait for it, or choose another folder") from None
    except OSError as error:
        raise UserError(f"cannot write to {nearest}: {error.strerror}") from None
    try:
        folder = scratch / "data"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        yield folder
        if nearest == destination:  # it may be a mount point or someone's working directory, so it stays
            for path in list(folder.iterdir()):
                path.rename(destination / path.name)
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(destination)
    finally:
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)
