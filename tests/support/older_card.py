"""Runs an older card's instructions and geometry on the GPU at hand, whose driver translates their PTX."""

import functools

import pytest

from tests.support.backends import PoisonedCudaBackend


def older_card(device):
    backend = PoisonedCudaBackend()
    if backend.device.arch < device.arch or backend.device.shared_memory < device.shared_memory:
        pytest.skip(f"this GPU cannot stand in for sm_{device.arch}")
    compiler = backend._gpu.compiler
    compiler.cubin = lambda kernel, _: _ptx(compiler, kernel._replace(entry=""), device.arch)
    backend.device = device._replace(multiprocessors=backend.device.multiprocessors)
    return backend


@functools.cache
def _ptx(compiler, kernel, arch):
    nvrtc, program = compiler.toolchain.nvrtc, compiler._program(kernel, arch)
    flags = [flag.replace("=sm_", "=compute_") for flag in program.flags]
    includes = [f"-I{directory}" for directory in compiler.toolchain.include_directories]
    headers, names = ([text.encode() for text in texts] for texts in (program.headers.values(), program.headers))
    handle = nvrtc.createProgram(program.source, "kernel.cu", headers, names)
    try:
        nvrtc.compileProgram(handle, (*flags, *includes))
        return nvrtc.getPTX(handle) + b"\0"
    finally:
        nvrtc.destroyProgram(handle)
