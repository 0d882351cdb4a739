"""Compiles kernels to machine code with NVRTC, through a disk cache."""

from __future__ import annotations

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from lsaccel.cuda.cache import DiskCache, cache_directory
from lsaccel.cuda.kernel import SOURCE_DIRECTORY, Kernel
from lsaccel.cuda.toolchain import find_toolchain, install_command
from lsaccel.errors import UserError

logger = logging.getLogger("lsaccel")

# NVRTC is called directly because CuPy's own compile functions need a driver, flush denormals to
# zero, and leave headers out of their cache key.
_FLAGS = ("--std=c++17", "--device-as-default-execution-space", "--ftz=false")
# Jetson and DRIVE chips. Machine code is not shared between one of these and any other architecture.
_INTEGRATED = (72, 87, 101)
_CUDA_HEADERS = ("cuda_fp16.h", "cuda_fp16.hpp", "cuda_bf16.h", "cuda_bf16.hpp")
_HOPPER_HEADER = "common/warpgroup.cuh"  # its instructions need the target sm_90a, whose code runs on sm_90 alone
_INCLUDE = re.compile(r"^#include <(.+\.cuh)>", re.MULTILINE)


class CompileError(RuntimeError):
    """NVRTC rejected a kernel. The message holds its log."""


class _Program(NamedTuple):
    """Everything that NVRTC is given, read once so that the cache key describes what was compiled."""

    description: str
    source: str
    headers: dict[str, str]
    flags: tuple[str, ...]


class Compiler:
    """Needs no GPU, and may be shared between threads. `cuda_version` is the framework's, such as "12.8"."""

    def __init__(self, cuda_version: str | None = None, source_directory: Path = SOURCE_DIRECTORY) -> None:
        self.toolchain = find_toolchain(cuda_version)
        self.cache = DiskCache(cache_directory() / "kernels")
        self.on_request: Callable[[Kernel, bool], None] | None = None  # told of each kernel, and whether it is cached
        self._source_directory = source_directory
        self._compiling: dict[str, threading.Lock] = {}
        self._identity = hashlib.sha256(repr(self.toolchain.nvrtc_version).encode())
        for name in _CUDA_HEADERS:
            self._identity.update((self.toolchain.include_directories[0] / name).read_bytes())

    def target(self, arch: int) -> int:
        """The architecture to compile for: a card also runs code for earlier ones of its generation."""
        known = self.toolchain.archs
        if arch in known:
            return arch
        earlier = [each for each in known if each // 10 == arch // 10 and each < arch]
        usable = [] if arch in _INTEGRATED else [each for each in earlier if each not in _INTEGRATED]
        if usable:
            return max(usable)
        major, minor = self.toolchain.nvrtc_version
        if arch > min(known):
            fix = f"Upgrade it: pip install --upgrade nvidia-cuda-nvrtc{'-cu12' if major == 12 else ''}"
        else:
            fix = f"Install a build of the framework for CUDA 12, then run: {install_command(12, replacing=True)}"
        raise UserError(f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{arch}). {fix}")

    def cubin(self, kernel: Kernel, arch: int) -> bytes:
        """The machine code of every entry in the kernel's file, for a card of architecture `arch`."""
        name, program = self._named_program(kernel, arch)
        cubin = self.cache.read(name)
        if self.on_request is not None:
            self.on_request(kernel, cubin is not None)
        if cubin is not None:
            return cubin
        logger.info("compiling %s for sm_%d", program.description, arch)
        return self._compile_once(name, program)

    def is_cached(self, kernel: Kernel, arch: int) -> bool:
        return self.cache.read(self._named_program(kernel, arch)[0]) is not None

    def fill_cache(self, kernel: Kernel, arch: int) -> None:
        """Compiles a kernel that nobody waits for yet."""
        self._compile_once(*self._named_program(kernel, arch))

    def resource_log(self, kernel: Kernel, arch: int) -> str:
        """The assembler's account of each entry's registers, spills and static shared memory."""
        # A hit in NVRTC's own cache would print nothing.
        uncached = ["--no-cache"] if self.toolchain.nvrtc_version >= (13, 0) else []
        return self._compile(self._program(kernel, arch), ["--ptxas-options=-v", *uncached])[1]

    def _compile_once(self, name: str, program: _Program) -> bytes:
        """A thread that finds another at work on the same program waits for that one's result."""
        with self._compiling.setdefault(name, threading.Lock()):
            if (cubin := self.cache.read(name)) is None:
                cubin, _ = self._compile(program)
                self.cache.write(name, cubin)
        return cubin

    def _named_program(self, kernel: Kernel, arch: int) -> tuple[str, _Program]:
        """The program, after the name of its file in the cache."""
        program, key = self._program(kernel, arch), self._identity.copy()
        key.update(repr(program).encode())
        return f"{Path(kernel.file).stem}-sm_{arch}-{key.hexdigest()[:32]}.bin", program

    def _program(self, kernel: Kernel, arch: int) -> _Program:
        source = (self._source_directory / kernel.file).read_text("utf-8")
        # Defines follow NVIDIA's headers rather than being flags, because those headers use names such as T.
        lines = [
            "#include <cuda_fp16.h>",
            "#include <cuda_bf16.h>",
            *(f"#define {name} {value if isinstance(value, str) else int(value)}" for name, value in kernel.defines),
            f'#line 1 "{kernel.file}"',
            source,
        ]
        headers, target = self._headers_of(source), self.target(arch)
        suffix = "a" if target == 90 and _HOPPER_HEADER in headers else ""
        flags = (*_FLAGS, f"--gpu-architecture=sm_{target}{suffix}")
        return _Program(describe(kernel), "\n".join(lines), headers, flags)

    def _headers_of(self, source: str) -> dict[str, str]:
        """Only the headers that `source` reaches, so that a change to another one compiles nothing again."""
        headers: dict[str, str] = {}
        waiting = _INCLUDE.findall(source)
        while waiting:
            if (name := waiting.pop()) not in headers:
                headers[name] = (self._source_directory / name).read_text("utf-8")
                waiting += _INCLUDE.findall(headers[name])
        return headers

    def _compile(self, program: _Program, extra_flags: Sequence[str] = ()) -> tuple[bytes, str]:
        nvrtc = self.toolchain.nvrtc
        includes = [f"-I{directory}" for directory in self.toolchain.include_directories]
        headers = [text.encode() for text in program.headers.values()]
        handle = nvrtc.createProgram(program.source, "kernel.cu", headers, [name.encode() for name in program.headers])
        try:
            nvrtc.compileProgram(handle, (*program.flags, *includes, *extra_flags))
            # CuPy drops the image's last byte, a zero, as if it ended a string.
            return nvrtc.getCUBIN(handle) + b"\0", nvrtc.getProgramLog(handle)
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(handle)
            raise CompileError(
                f"cannot compile {program.description} with {' '.join(program.flags)}:\n{log}"
            ) from error
        finally:
            nvrtc.destroyProgram(handle)


def describe(kernel: Kernel) -> str:
    """The name of a compilation, such as `rowwise/dropout.cu (T=__half)`."""
    return f"{kernel.file} ({', '.join(f'{name}={value}' for name, value in kernel.defines)})"
