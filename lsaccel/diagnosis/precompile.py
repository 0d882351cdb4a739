"""Fills the kernel cache ahead of a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from lsaccel.cuda.compiler import Compiler
from lsaccel.cuda.kernel import Device, Kernel
from lsaccel.ops.catalogue import DTYPES, Sizes, list_calls
from lsaccel.text.progress import progress_bar

# IWSLT, Transformer-base, BART-base, and Transformer-big or BART-large.
USUAL_SIZES = (Sizes(512, 1024, 4), Sizes(512, 2048, 8), Sizes(768, 3072, 12), Sizes(1024, 4096, 16))

# The shared memory that one block may have, in KiB, by architecture.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
KNOWN_DEVICES = {arch: Device(arch, 1, kib * 1024, tensor_maps=arch == 90) for arch, kib in _SHARED_KIB.items()}

_MOST_THREADS = 16  # each compilation takes a few hundred megabytes


def precompile(compiler: Compiler, device: Device, all_sizes: Iterable[Sizes]) -> list[Kernel]:
    """Compiles what models of these sizes need, in every precision. Returns one kernel of each compilation."""
    calls = [call for sizes in all_sizes for dtype in DTYPES for call in list_calls(device, dtype, sizes)]
    kernels = list({call.kernel._replace(entry=""): call.kernel for call in calls}.values())
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        with progress_bar(f"compiling for sm_{device.arch}", "kernels", len(kernels)) as bar:
            for _ in pool.map(lambda kernel: compiler.cubin(kernel, device.arch), kernels):
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    return kernels
