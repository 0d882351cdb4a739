"""Compiles the kernels that a model is about to need on spare cores, while its first ones are being launched.

A kernel is compiled at its first launch, so on a cold cache a training step would wait for each in turn. A dry run can
name the kernels beforehand. The rest are guessed: the first launches give away a model's type and sizes, and the
catalogue lists what follows from those. A wrong guess costs only time on a spare core, because launches still ask the
compiler for exactly what they need.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

from lsaccel.cuda.compiler import Compiler
from lsaccel.cuda.kernel import Device, Kernel
from lsaccel.ops.catalogue import DTYPES, Sizes, list_calls
from lsaccel.ops.contract import c_type

# Kernels that are needed together, by the start of their files' names. Those that a step needs late come first, because
# the launching thread compiles the early ones itself in the meantime.
_GROUPS = {
    "training": (
        *("embedding/", "attention/backward", "product/", "rowwise/cross_entropy", "optim/", "rowwise/column_sum"),
        *("rowwise/activation", "attention/forward", "rowwise/layer_norm"),
    ),
    "FP8": ("fp8/",),
    "decoding": ("decoding/",),
}
_DTYPE_NAMES = {c_type(dtype): dtype for dtype in DTYPES}
_USUAL_HEAD_SIZE, _USUAL_EXPANSION = 64, 4  # assumed until a launch shows the true ones
_MOST_THREADS = 8  # each compilation takes a few hundred megabytes, and each rank has threads of its own

next_dtype = ContextVar[str | None]("next dtype", default=None)  # in which the same model is about to run too


class Lookahead:
    """For `Compiler.on_request`. With a warm cache it starts no thread."""

    def __init__(self, compiler: Compiler, device: Device) -> None:
        self._compiler, self._device = compiler, device
        self._sizes: Sizes | None = None
        self._started: set[tuple[str, str, Sizes]] = set()
        self._expected: set[Kernel] = set()
        spare_cores = min(len(os.sched_getaffinity(0)) - 1, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(spare_cores, "lsaccel-compile") if spare_cores else None

    def __call__(self, kernel: Kernel, cached: bool) -> None:
        self._sizes = _sizes_after(kernel, self._sizes)
        if not cached and kernel._replace(entry="") not in self._expected:
            self._guess(kernel)

    def expect(self, kernels: Iterable[Kernel]) -> None:
        """Starts on kernels that are certain to be launched, in this order, and then on what may follow the last."""
        missing = []
        for kernel in dict.fromkeys(each._replace(entry="") for each in kernels):
            self._sizes = _sizes_after(kernel, self._sizes)
            if self._pool and not self._compiler.is_cached(kernel, self._device.arch):
                missing.append(kernel)
                self._pool.submit(self._compiler.fill_cache, kernel, self._device.arch)
        self._expected.update(missing)
        if in_training := [kernel for kernel in missing if kernel.file.startswith(_GROUPS["training"])]:
            self._guess(in_training[-1])

    def _guess(self, kernel: Kernel) -> None:
        dtype = _DTYPE_NAMES.get(str(dict(kernel.defines).get("T")))
        group = next((name for name, files in _GROUPS.items() if kernel.file.startswith(files)), None)
        # The optimizer has float32 kernels whatever the model's type is, and nothing follows it.
        if not (group and dtype and self._sizes and self._pool) or kernel.file.startswith("optim/"):
            return
        for each in (dtype, next_dtype.get() or dtype):
            if (group, each, self._sizes) not in self._started and not self._compiler.cache.write_failed:
                self._started.add((group, each, self._sizes))
                self._pool.submit(self._start, self._pool, _GROUPS[group], each, self._sizes)

    def _start(self, pool: ThreadPoolExecutor, files: tuple[str, ...], dtype: str, sizes: Sizes) -> None:
        """Nobody reads these jobs' errors. If a kernel is needed, its launch meets the same error and raises it."""
        kernels = dict.fromkeys(call.kernel._replace(entry="") for call in list_calls(self._device, dtype, sizes))
        for kernel in (kernel for start in files for kernel in kernels if kernel.file.startswith(start)):
            pool.submit(self._compiler.fill_cache, kernel, self._device.arch)


def _sizes_after(kernel: Kernel, sizes: Sizes | None) -> Sizes | None:
    """The model's sizes, with what this kernel's defines show of them."""
    defines = dict(kernel.defines)
    if kernel.file.startswith(("embedding/embedding", "rowwise/layer_norm")):
        width = int(defines["WIDTH"])
        if sizes is None or sizes.width != width:
            return Sizes(width, _USUAL_EXPANSION * width, max(1, width // _USUAL_HEAD_SIZE))
    elif sizes and kernel.file.startswith(("rowwise/activation", "product/relu")):
        return sizes._replace(feed_forward=int(defines["WIDTH"]))
    elif sizes and kernel.file.startswith("attention/") and sizes.width % int(defines["HEAD_SIZE"]) == 0:
        return sizes._replace(heads=sizes.width // int(defines["HEAD_SIZE"]))
    return sizes
