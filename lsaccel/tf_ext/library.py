"""Builds the custom op with the system's C++ compiler, caches it, and loads it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import tensorflow as tf
from filelock import FileLock

from lsaccel.cuda.cache import cache_directory
from lsaccel.errors import UserError

logger = logging.getLogger("lsaccel")

SOURCE_DIRECTORY = Path(__file__).parent / "native"
SUPPORTED_VERSIONS = ("2.21", "2.22")

_FLAGS = ("-shared", "-fPIC", "-O1", "-DNDEBUG", "-w", "-fvisibility=hidden")
_INSTALL_COMPILER = "Install g++ 9 or later (on Debian and Ubuntu: apt install g++), or name a compiler in CXX."


def check_tensorflow_version() -> None:
    """The op and the optimizer use parts of TensorFlow that change between releases."""
    if ".".join(tf.__version__.split(".")[:2]) not in SUPPORTED_VERSIONS:
        raise UserError(
            f"lsaccel supports TensorFlow {' and '.join(SUPPORTED_VERSIONS)}, but {tf.__version__} is installed. "
            f"Install a supported one: pip install 'tensorflow=={SUPPORTED_VERSIONS[-1]}.*' "
            f"'tf-keras=={SUPPORTED_VERSIONS[-1]}.*'"
        )


class Library:
    """The loaded op."""

    def __init__(self, path: Path) -> None:
        self.ops = tf.load_op_library(str(path))
        self._add_image = ctypes.CDLL(str(path)).lsaccel_add_image
        self._add_image.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t)
        self._add_image.restype = None

    def add_image(self, name: str, cubin: bytes) -> None:
        self._add_image(name.encode(), cubin, len(cubin))


@functools.cache
def load() -> Library:
    return Library(build())


def build() -> Path:
    """The op's shared library for the installed TensorFlow. A damaged one is built again."""
    folder = cache_directory() / "tensorflow" / f"{tf.__version__}-{_fingerprint()}"
    path, checksum = folder / "launch_op.so", folder / "launch_op.sha256"

    def is_sound() -> bool:
        return path.is_file() and checksum.is_file() and checksum.read_bytes() == _digest(path)

    if is_sound():
        return path
    compiler = _find_compiler()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not is_sound():
                fresh = Path(scratch) / path.name
                _compile(compiler, fresh)
                checksum.write_bytes(_digest(fresh))
                fresh.replace(path)
    except OSError as error:
        raise UserError(
            f"cannot build the TensorFlow op in {folder}: {error}. Set LSACCEL_CACHE_DIR to a folder you can write to."
        ) from error
    return path


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _fingerprint() -> str:
    # Include paths are left out, so that environments with the same TensorFlow share a build.
    flags = [flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")]
    inputs = [tf.__git_version__, platform.machine(), platform.libc_ver(), *_FLAGS, *flags]
    inputs += [source.read_bytes() for source in sorted(SOURCE_DIRECTORY.glob("*.[ch]*"))]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    cause = f"CXX names {chosen[0]}, which was not found" if chosen else "there is none on PATH"
    raise UserError(f"building the TensorFlow op needs a C++ compiler, but {cause}. {_INSTALL_COMPILER}")


def _compile(compiler: list[str], output: Path) -> None:
    logger.info("lsaccel: building the custom op for TensorFlow %s; later runs reuse it", tf.__version__)
    command = [*compiler, *_FLAGS, *tf.sysconfig.get_compile_flags(), str(SOURCE_DIRECTORY / "launch_op.cc")]
    command += ["-o", str(output), *tf.sysconfig.get_link_flags(), "-ldl"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UserError(
            f"{compiler[0]} could not build the op for TensorFlow {tf.__version__}. {_INSTALL_COMPILER}\n"
            f"{shlex.join(command)}\n{result.stderr[-4000:]}"
        )
