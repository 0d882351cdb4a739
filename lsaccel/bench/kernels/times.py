"""Times a kernel beside PyTorch's, eager and compiled. A task for a worker.

One graph runs the forward pass on many sets of inputs, together far larger than the cache, and a second runs their
backward passes. So neither launch costs nor cache hits are in anyone's figure.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.kernels.cases import Case, Inputs, Pass, build_case, through_autograd
from lsaccel.bench.kernels.grid import KernelCell
from lsaccel.bench.kernels.torch_attention import fastest_backend, usable_backends

DIRECTIONS = ("forward", "backward")
_CACHES = 8  # what the sets move, in multiples of the L2 cache
_ASSUMED_CACHE = 64 << 20
_MOST_SETS = 512
_MOST_INPUT_BYTES = 1 << 31

Way = Callable[[Inputs], Pass]


def rehearse(cell: KernelCell) -> None:
    with timing.capturable():
        _ways(cell)
    timing.release_memory()


def measure(cell: KernelCell) -> dict[str, Any]:
    with timing.capturable():
        row = _compare(cell)
    timing.release_memory()
    return row


def count_sets(moved_bytes: float, input_bytes: int, cache_bytes: int) -> int:
    return max(2, min(math.ceil(_CACHES * cache_bytes / moved_bytes), _MOST_INPUT_BYTES // input_bytes, _MOST_SETS))


def _compare(cell: KernelCell) -> dict[str, Any]:
    bandwidth, (case, ways) = timing.copy_bandwidth(), _ways(cell)
    sets = [case.make()]
    cache = getattr(torch.cuda.get_device_properties(0), "L2_cache_size", _ASSUMED_CACHE) if timing.on_gpu() else 0
    count = count_sets(case.moved_bytes[0], sum(tensor.nbytes for tensor in sets[0].tensors), cache)
    sets += [case.make() for _ in range(count - 1)]
    began = time.monotonic()
    times = {name: _microseconds(way, sets, cell.repeats) for name, way in ways.items()}
    medians = {name: [statistics.median(each) for each in repeats] for name, repeats in times.items()}
    eager = min((name for name in ways if name not in ("lsaccel", "compiled")), key=lambda name: sum(medians[name]))
    row: dict[str, Any] = {"bandwidth": bandwidth, "input_sets": count, "compile": cell.compile_mode}
    for index, moved in enumerate(case.moved_bytes):
        own = times["lsaccel"][index]
        row[DIRECTIONS[index]] = {
            "bytes": moved,
            "lsaccel_us": medians["lsaccel"][index],
            "spread": (max(own) - min(own)) / medians["lsaccel"][index],
            "eager_us": medians[eager][index],
            "compiled_us": medians["compiled"][index] if "compiled" in medians else None,
        }
    if cell.group == "attention":
        row["backends_us"] = {name: sum(each) for name, each in medians.items() if name not in ("lsaccel", "compiled")}
        row |= {"attention_backend": eager, "operations": case.operations, "handed_over": case.handed_over}
    return row | {"timed_spans": [(began, time.monotonic())]}


@functools.cache
def _ways(cell: KernelCell) -> tuple[Case, dict[str, Way]]:
    """Each has run once. lsaccel's comes last, because it may overwrite its inputs."""
    case = build_case(cell)
    inputs = case.make()
    functions, compilable = {"eager": case.pytorch}, case.compilable or case.pytorch
    chosen = {}
    if cell.group == "attention":

        def attend(backend: str) -> None:
            _run_once(functools.partial(through_autograd, functools.partial(case.pytorch, backend=backend)), inputs)

        functions = {backend: functools.partial(case.pytorch, backend=backend) for backend in usable_backends(attend)}
        chosen = {} if cell.compile_mode == "off" else {"backend": fastest_backend(attend)}
    if cell.compile_mode != "off":
        functions["compiled"] = functools.partial(timing.compiled(compilable, cell.compile_mode == "dynamic"), **chosen)
    ways: dict[str, Way] = {name: functools.partial(through_autograd, each) for name, each in functions.items()}
    ways["lsaccel"] = lambda given: case.fused(*(tensor.detach() for tensor in given.tensors), *given.gradients)
    for way in ways.values():
        _run_once(way, inputs)
    return case, ways


def _run_once(way: Way, inputs: Inputs) -> None:
    _, backward = way(inputs)
    if backward is not None:
        backward()


def _microseconds(way: Way, sets: list[Inputs], repeats: int) -> list[list[float]]:
    """The times of one call, forward and then backward if there is one."""
    passes: list[Pass] = []
    gradients: list[Any] = []  # outputs are kept too, or all sets would write to one place in the cache

    def forward() -> None:
        passes[:] = [way(inputs) for inputs in sets]

    def backward() -> None:
        gradients[:] = [run() for _, run in passes if run is not None]

    stages = timing.recorded(*([forward, backward] if sets[0].gradients else [forward]))
    times = timing.stage_seconds(stages, repeats)
    del stages, passes[:], gradients[:]
    if timing.on_gpu():
        torch.cuda.empty_cache()  # a finished graph's pool is not reused until it has been given back
    return [[1e6 * seconds / len(sets) for seconds in each] for each in times]
