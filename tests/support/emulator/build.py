"""Builds the scheduler and each kernel variant with g++, once for each content."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from lsaccel.cuda.kernel import SOURCE_DIRECTORY

_HERE = Path(__file__).parent
_INCLUDE_PATH = (_HERE / "include", SOURCE_DIRECTORY)
_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-strict-aliasing")
_KERNEL_FLAGS = (
    "-Og",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
    "-fvisibility=hidden",
    "-fno-gnu-unique",
    "-fno-asynchronous-unwind-tables",
    "-nostdlib",  # halves the time to link; the scheduler has already loaded libc and libm
    "-Wl,-z,now",
)


@functools.cache
def scheduler():
    # Fortified longjmp refuses to leave a fiber's stack. PyDLL keeps the GIL, so launches never overlap.
    return ctypes.PyDLL(_build([_HERE / "scheduler.cpp"], ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]))


@functools.cache
def kernel_library(kernel, arch):
    source = SOURCE_DIRECTORY / kernel.file
    flags = [
        *_KERNEL_FLAGS,
        *(f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in kernel.defines),
        f"-D__CUDA_ARCH__={arch * 10}",
        f"-DKERNEL_FILE=<{kernel.file}>",
        f"-DKERNEL_ENTRY={kernel.entry}",
        scheduler()._name,
    ]
    library = ctypes.PyDLL(_build([_HERE / "entry.cpp", source], flags))
    library.emulator_signature.restype = ctypes.c_char_p
    return library


def _build(sources, flags):
    """Compiles the first source, which includes the others."""
    directories = [*_INCLUDE_PATH, sources[-1].parent]
    digest = hashlib.sha256(repr((_COMMON_FLAGS, flags)).encode())
    for path in _with_includes(sources, directories):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("LSACCEL_TEST_CACHE") or Path.home() / ".cache" / "lsaccel-emulator")
    library = cache / f"{sources[-1].stem}-{digest.hexdigest()[:24]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch) / library.name
            includes = [f"-I{directory}" for directory in directories]
            command = ["g++", *_COMMON_FLAGS, *includes, sources[0], *flags, "-o", built]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"g++ cannot build {sources[-1].name}:\n{result.stderr[:6000]}")
            built.replace(library)
    return str(library)


def _with_includes(sources, directories):
    paths = list(sources)
    for path in paths:
        for name in re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', path.read_text(), re.MULTILINE):
            found = next((directory / name for directory in directories if (directory / name).exists()), None)
            if found and found not in paths:
                paths.append(found)
    return paths
