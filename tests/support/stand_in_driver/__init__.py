"""A stand-in for NVIDIA's libraries, on which TensorFlow's CUDA build finds two GPUs.

It must be on `LD_LIBRARY_PATH` when a process starts. TensorFlow's kernels do nothing on it; ours are handed to the
emulator. Nothing here imports a framework.
"""

import ctypes
import mmap
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).with_name("driver.cc")

_LIBRARIES = (
    *("cuda.so.1", "cudart.so.12", "nvidia-ml.so.1", "cublas.so.12", "cublasLt.so.12"),
    *("cudnn.so.9", "cufft.so.11", "cusolver.so.11", "cusparse.so.12"),
)
_ENTRY_POINT = re.compile(rb"\0((?:cu[A-Z]|cuda[A-Z]|__cuda[A-Z]|nvml[A-Z]|cublas[A-Z])\w+)(?=\0)")
_LAUNCH_FAILED = 719


def build(folder, clients=()):
    """Builds it in `folder`, with each entry point that `clients` name. Returns the environment that selects it."""
    wanted = {"cuInit"}
    for client in clients:
        with open(client, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            wanted.update(name.decode() for name in _ENTRY_POINT.findall(content))
    wanted -= set(re.findall(r"^[^ (\n][^(\n]* (\w+)\(", SOURCE.read_text(), re.MULTILINE))
    aliases = "".join(f'int {name}() __attribute__((alias("succeed")));\n' for name in sorted(wanted))
    generated, library = folder / "generated.cc", folder / "stand_in.so"
    generated.write_text(f'extern "C" {{\nint succeed() {{ return 0; }}\n{aliases}}}\n')
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "-w", SOURCE, generated, "-o", library], check=True)
    for name in _LIBRARIES:
        (folder / f"lib{name}").symlink_to(library)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    # One allocation a tensor, so that the emulator knows where each ends.
    return {**os.environ, "LD_LIBRARY_PATH": search_path, "TF_GPU_ALLOCATOR": "cuda_malloc"}


class _Event(ctypes.Structure):
    _fields_ = [
        ("kind", ctypes.c_char_p),
        ("entry", ctypes.c_char_p),
        ("image", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("card", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint),
        ("shared_memory", ctypes.c_uint),
    ]


class Event(NamedTuple):
    """`kind` is launch, load, upload, download, copy, exchange or wait. Only our kernels have an `entry`."""

    kind: str
    card: int
    stream: int
    entry: str = ""
    grid: tuple = ()
    block: int = 0
    args: tuple = ()  # `Buffer`s, None, ints and floats


class Observer:
    """Collects `events`. Launches of the kernels given to `expect` are checked, and emulated while `emulate` is set."""

    def __init__(self):
        self.events, self.errors, self.emulate = [], [], True
        self._kernels, self._images = {}, {}
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._driver.stand_in_extent.restype = ctypes.c_longlong
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Event))(self._observe)
        self._driver.stand_in_observe(self._callback)

    def close(self):
        self._driver.stand_in_observe(None)

    def expect(self, kernel, cubin, signature, device):
        self._kernels[kernel.entry, cubin] = (kernel, signature, device)

    def _observe(self, pointer):
        event = pointer.contents
        try:
            self.events.append(self._our_launch(event) or Event(event.kind.decode(), event.card, event.stream))
        except Exception as error:  # it cannot cross the driver
            self.errors.append(error)
            return _LAUNCH_FAILED
        return 0

    def _our_launch(self, event):
        from tests.support import emulator

        entry = event.entry.decode()
        for (known_entry, cubin), (kernel, signature, device) in list(self._kernels.items()):
            if known_entry == entry and _starts_with(event.image, cubin):
                args = [self._argument(role, event.arguments[at], event.card) for at, role in enumerate(signature)]
                if self.emulate:
                    emulator.launch(kernel, tuple(event.grid), event.block, event.shared_memory, args, device)
                return Event("launch", event.card, event.stream, entry, tuple(event.grid), event.block, tuple(args))
        return None

    def _argument(self, role, address, card):
        from tests.support.emulator import Access, Buffer

        value = (ctypes.c_float if role == "f" else ctypes.c_int64).from_address(address).value
        if role in "if":
            return value
        if value == 0:
            return None
        owner = ctypes.c_int()
        size = self._driver.stand_in_extent(ctypes.c_void_p(value), ctypes.byref(owner))
        assert size > 0 and owner.value == card, f"a pointer is not in the memory of card {card}"
        assert value % 16 == 0, "a pointer is not aligned"
        return Buffer(value, size, Access.UPDATE)


def _starts_with(address, content):
    """Compares a page at a time, so as not to read past the end of a shorter image."""
    pages = range(0, len(content), 256)
    return all(ctypes.string_at(address + at, len(content[at : at + 256])) == content[at : at + 256] for at in pages)
