"""Names for a compiled kernel and for the card that runs it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

SOURCE_DIRECTORY = Path(__file__).parent / "kernels"


class Kernel(NamedTuple):
    """An `extern "C"` entry point. Entries with equal file and defines share one compilation."""

    file: str
    entry: str
    defines: tuple[tuple[str, int | str], ...] = ()


class TensorMap(NamedTuple):
    """A dense matrix as a kernel's argument; see common/tensor_map.cuh. One that the kernel ignores has no rows."""

    address: int
    rows: int
    columns: int  # of two bytes each
    box_rows: int


class Device(NamedTuple):
    """What launch geometry may depend on."""

    arch: int  # 90 for sm_90; 0 on the CPU path
    multiprocessors: int
    shared_memory: int  # the most dynamic shared memory that one block may ask for, in bytes
    tensor_maps: bool = False  # the card is a Hopper, and its launcher can pass these


CPU = Device(arch=0, multiprocessors=1, shared_memory=48 * 1024)
