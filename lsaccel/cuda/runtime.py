"""Launches kernels on a framework's own stream and memory."""

from __future__ import annotations

import array
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lsaccel.cuda.compiler import Compiler, describe
from lsaccel.cuda.driver import Driver
from lsaccel.cuda.kernel import Kernel, TensorMap
from lsaccel.cuda.toolchain import install_command
from lsaccel.errors import UserError

_MAX_ARGUMENTS = 512  # a kernel's parameters are limited to 4 KB
_MOST_TENSOR_MAPS = 4096  # kept, because a step meets the same addresses again


@dataclass(slots=True)
class _Function:
    handle: int
    pack_into: Callable[..., None]
    shared_memory_limit: int


class _Arguments(threading.local):
    """An 8-byte slot for each argument, and the table of their addresses that the driver reads.

    Each thread has its own, because a launch releases the GIL.
    """

    def __init__(self) -> None:
        slots = array.array("Q", bytes(8 * _MAX_ARGUMENTS))
        self.table = array.array("Q", (_address_of(slots) + 8 * index for index in range(_MAX_ARGUMENTS)))
        self.slots_and_table = (slots, _address_of(self.table))

    def table_with(self, addresses: Mapping[int, int], count: int) -> array.array[int]:
        """A copy of the table, for a launch of which some arguments do not fit a slot and lie at `addresses`."""
        table = self.table[:count]
        for index, address in addresses.items():
            table[index] = address
        return table


def _address_of(words: array.array[int]) -> int:
    return words.buffer_info()[0]


class Gpu:
    """One card. Any thread may launch on it, whichever card is current there."""

    def __init__(self, index: int, cuda_version: str | None = None) -> None:
        self.compiler = Compiler(cuda_version)
        from cupy_backends.cuda.api import driver as api

        self._api = api
        self._driver = Driver()
        check_driver(self._driver.version(), self.compiler.toolchain.nvrtc_version)
        device = self._driver.device(index)
        self.device = device._replace(tensor_maps=device.arch == 90)
        self.compiler.target(self.device.arch)
        self._context = self._driver.primary_context(index)
        self._arguments = _Arguments()
        self._encode = functools.lru_cache(_MOST_TENSOR_MAPS)(self._driver.encode)
        self._modules: dict[Kernel, int] = {}
        self._functions: dict[Kernel, _Function] = {}
        self._loading = threading.Lock()

    def launch(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: int,
        shared_memory: int,
        words: Sequence[int | float],
        stream: int,
        maps: Mapping[int, TensorMap] | None = None,
    ) -> None:
        """Queues the kernel on the raw `stream`. In `words` an int is a pointer or `i64`, a float a `float`.

        `maps` take the places of some of the words.
        """
        api = self._api
        if api.ctxGetCurrent() != self._context:
            with self._driver.using(self._context):
                return self.launch(kernel, grid, block, shared_memory, words, stream, maps)
        function = self._functions.get(kernel) or self._load(kernel, words)
        slots, table = self._arguments.slots_and_table
        function.pack_into(slots, 0, *words)
        if maps:
            encoded = {index: self._encode(each) for index, each in maps.items()}
            own_table = self._arguments.table_with({at: each.getPtr() for at, each in encoded.items()}, len(words))
            table = _address_of(own_table)
        x, y, z = (*grid, 1, 1)[:3]
        try:
            if shared_memory > function.shared_memory_limit:
                self._allow_all_shared_memory(function)
            api.launchKernel(function.handle, x, y, z, block, 1, 1, shared_memory, stream, table, 0)
        except api.CUDADriverError as error:
            raise RuntimeError(
                f"cannot launch {kernel.entry} of {describe(kernel)} with grid {tuple(grid)}, {block} threads "
                f"and {shared_memory} bytes of shared memory: {error}"
            ) from error

    def _load(self, kernel: Kernel, words: Sequence[int | float]) -> _Function:
        api = self._api
        module = kernel._replace(entry="")
        with self._loading, self._driver.relaxed_capture():
            if module not in self._modules:
                self._modules[module] = api.moduleLoadData(self.compiler.cubin(kernel, self.device.arch))
            handle = api.moduleGetFunction(self._modules[module], kernel.entry)
            limit = api.funcGetAttribute(api.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, handle)
        layout = struct.Struct("".join("f4x" if isinstance(word, float) else "q" for word in words))
        function = self._functions[kernel] = _Function(handle, layout.pack_into, limit)
        return function

    def _allow_all_shared_memory(self, function: _Function) -> None:
        api = self._api
        static = api.funcGetAttribute(api.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.handle)
        limit = self.device.shared_memory - static
        api.funcSetAttribute(function.handle, api.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
        function.shared_memory_limit = limit


def check_driver(driver_version: tuple[int, int], nvrtc_version: tuple[int, int]) -> None:
    """Machine code loads on any driver of the compiler's major version or a later one."""
    if driver_version[0] < nvrtc_version[0]:
        raise UserError(
            f"The NVIDIA driver supports CUDA {driver_version[0]}, but NVRTC is from CUDA {nvrtc_version[0]}. "
            f"Upgrade the driver, or use CUDA 12 throughout: {install_command(12, replacing=True)}"
        )
