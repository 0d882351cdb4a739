"""Compiled kernels on disk. The cache only saves time: no state of it can make a run fail."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import uuid
from pathlib import Path

logger = logging.getLogger("lsaccel")

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    """`$LSACCEL_CACHE_DIR`, or `lsaccel` in the user's cache folder."""
    if chosen := os.environ.get("LSACCEL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "lsaccel"


class DiskCache:
    """Checksummed files that appear by an atomic rename, so processes need no lock, even on NFS."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.write_failed = False

    def read(self, name: str) -> bytes | None:
        """The content, or None if it is absent or damaged."""
        try:
            stored = (self.directory / name).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if checksum == hashlib.sha256(content).digest() else None

    def write(self, name: str, content: bytes) -> None:
        partial = self.directory / f".{uuid.uuid4().hex}.partial"
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(hashlib.sha256(content).digest() + content)
            partial.replace(self.directory / name)
        except OSError as error:
            if not self.write_failed:
                self.write_failed = True
                logger.warning(
                    "cannot write to the kernel cache %s (%s), so every run will compile again; "
                    "set LSACCEL_CACHE_DIR to a writable folder",
                    self.directory,
                    error.strerror,
                )
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
