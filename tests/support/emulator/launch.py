"""One emulated launch, on guarded copies of its buffers."""

import ctypes
import enum
import mmap
import struct
from typing import NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Device
from tests.support.emulator import build

# Few multiprocessors, so that small inputs already make a block loop over several rows.
EMULATED_H100 = Device(arch=90, multiprocessors=2, shared_memory=227 * 1024)

_POISON = 0xFF  # NaN in every float type, -1 in every integer type
_GUARD_BYTES = 256 * mmap.PAGESIZE
_ALIGNMENT = 16
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_KINDS = {float: "f", int: "i"}
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class KernelFault(AssertionError):
    """The kernel did something that is an error or a race on a GPU."""


class Access(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()  # poisoned first, unless another argument reads the same memory
    UPDATE = enum.auto()


class Buffer(NamedTuple):
    address: int
    size: int  # in bytes
    access: Access = Access.READ

    @classmethod
    def of(cls, array, access=Access.READ):
        assert array.flags.c_contiguous
        return cls(array.ctypes.data, array.nbytes, access)


class _Launch(ctypes.Structure):
    _fields_ = [
        ("run", ctypes.c_void_p),
        ("poison_static_shared", ctypes.c_void_p),
        ("words", ctypes.c_char_p),
        ("shared_memory", ctypes.c_void_p),
        ("shared_bytes", ctypes.c_int64),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("reverse", ctypes.c_int),
        ("fault_address", ctypes.c_size_t),
        ("error", ctypes.c_char * 256),
    ]


class _Guarded:
    """Poisoned bytes between inaccessible pages. What alignment leaves over is checked afterwards."""

    def __init__(self, name, size):
        self.name = name
        span = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, span + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        self._base = memory.ctypes.data
        _mprotect(self._base, _GUARD_BYTES, 0)
        _mprotect(self._base + _GUARD_BYTES + span, _GUARD_BYTES, 0)
        self._pages = memory[_GUARD_BYTES : _GUARD_BYTES + span]
        self._pages[:] = _POISON
        start = (span - size) // _ALIGNMENT * _ALIGNMENT
        self.address = self._base + _GUARD_BYTES + start
        self.bytes = self._pages[start : start + size]
        self._margins = (self._pages[:start], self._pages[start + size :])

    def make_read_only(self):
        _mprotect(self._base + _GUARD_BYTES, self._pages.size, mmap.PROT_READ)

    def owns(self, address):
        return 0 <= address - self._base < self._pages.size + 2 * _GUARD_BYTES

    def margins_intact(self):
        return all(margin.min(initial=_POISON) == _POISON for margin in self._margins)


class _Region:
    """Arguments that overlap, and so share one guarded copy."""

    def __init__(self, buffers):
        self.buffers = buffers
        self.start = min(buffer.address for buffer in buffers.values())
        size = max(buffer.address + buffer.size for buffer in buffers.values()) - self.start
        self.original = np.frombuffer((ctypes.c_ubyte * size).from_address(self.start), np.uint8)
        self.accesses = {buffer.access for buffer in buffers.values()}
        self.written = self.accesses != {Access.READ}

    def copy(self):
        guarded = _Guarded(f"argument {min(self.buffers)}", self.original.size)
        if self.accesses != {Access.WRITE}:
            guarded.bytes[:] = self.original
        if not self.written:
            guarded.make_read_only()
        return guarded


def launch(kernel, grid, block, shared_memory, args, device=EMULATED_H100, both_orders=True, tensor_maps=None):
    """Runs a kernel whose `args` are `Buffer`s, `None`, ints and floats.

    With `both_orders` it runs again with blocks, warps and lanes reversed, and must give the same bits.
    `tensor_maps` has the rows, the columns and a box's rows of each argument that is passed as one.
    """
    maps = tensor_maps or {}
    grid = (*map(int, grid), 1, 1)[:3]
    if not (0 < block <= 1024 and all(0 < size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True))):
        raise KernelFault(f"{kernel.entry}: a GPU refuses a grid of {grid} with {block} threads a block")
    if shared_memory > device.shared_memory:
        raise KernelFault(f"{kernel.entry}: {shared_memory} bytes of shared memory do not fit {device}")
    library = build.kernel_library(kernel, device.arch)
    expected = library.emulator_signature().decode()
    given = "".join("m" if index in maps else _KINDS.get(type(arg), "p") for index, arg in enumerate(args))
    if given != expected:
        raise KernelFault(f"{kernel.entry} takes {expected} (pointer, map, i64, float, ? unsupported) but got {given}")

    regions = _regions(args)
    try:
        results = _run(library, grid, block, shared_memory, args, maps, regions, reverse=False)
        again = _run(library, grid, block, shared_memory, args, maps, regions, reverse=True) if both_orders else results
    except KernelFault as fault:
        raise KernelFault(f"{kernel.entry} {dict(kernel.defines)}: {fault}") from None
    for region, first, second in zip(regions, results, again, strict=True):
        if region.written:
            if not np.array_equal(first.bytes, second.bytes):
                raise KernelFault(f"{kernel.entry}: race: {first.name} depends on the order in which threads run")
            region.original[:] = first.bytes


def _regions(args):
    buffers = {index: arg for index, arg in enumerate(args) if isinstance(arg, Buffer) and arg.size}
    groups, end = [], 0
    for index, buffer in sorted(buffers.items(), key=lambda item: item[1].address):
        if buffer.address >= end:
            groups.append({})
        groups[-1][index] = buffer
        end = max(end, buffer.address + buffer.size)
    return [_Region(group) for group in groups]


def _run(library, grid, block, shared_memory, args, maps, regions, reverse):
    copies = [region.copy() for region in regions]
    shared = _Guarded("dynamic shared memory", shared_memory)
    values = [arg if isinstance(arg, int | float) else 0 for arg in args]
    for region, copy in zip(regions, copies, strict=True):
        for index, buffer in region.buffers.items():
            values[index] = copy.address + buffer.address - region.start
    layouts = {index: (ctypes.c_int64 * 4)(values[index], *sizes) for index, sizes in maps.items()}
    for index, layout in layouts.items():
        values[index] = ctypes.addressof(layout)
    request = _Launch(
        ctypes.cast(library.emulator_run, ctypes.c_void_p),
        ctypes.cast(library.emulator_poison, ctypes.c_void_p),
        b"".join(struct.pack("f4x" if isinstance(value, float) else "q", value) for value in values),
        shared.address,
        shared_memory,
        grid,
        block,
        reverse,
    )
    build.scheduler().run_grid(ctypes.byref(request))
    for guarded in (*copies, shared):
        if request.error and guarded.owns(request.fault_address):
            offset, size = request.fault_address - guarded.address, guarded.bytes.size
            what = "write to read-only" if 0 <= offset < size else "overrun of"
            raise KernelFault(f"{what} {guarded.name}, at byte {offset} of {size}: {request.error.decode()}")
        if not guarded.margins_intact():
            raise KernelFault(f"overrun of {guarded.name}: a write just outside it")
    if request.error:
        raise KernelFault(request.error.decode())
    return copies
