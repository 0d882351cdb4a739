"""Clocks and memory gauges for the device that a worker measures on: its GPU if there is one, else the CPU."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lsaccel.bench.harness import turn
from lsaccel.bench.training.workload import Timing
from lsaccel.engine.graphs.capture import CudaCapturer, capturer_for

MOST_WARM_UP_PASSES = 24


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu() else torch.device("cpu")


@functools.cache
def on_gpu() -> bool:
    return torch.cuda.is_available()


def synchronize() -> None:
    if on_gpu():
        torch.cuda.synchronize()


def release_memory() -> None:
    if on_gpu():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def start_device() -> None:
    """Pays for the CUDA context and cuBLAS before the worker holds a share of the card's memory."""
    square = torch.ones(64, 64, device=device())
    torch.mm(square, square)


def join_ranks(name: str) -> None:
    """Forms a group with the other ranks' workers for the cell of that name, through torchrun's store."""
    store, rank, ranks = next(torch.distributed.rendezvous("env://"))
    if on_gpu():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = torch.distributed.PrefixStore(name, store)
    torch.distributed.init_process_group("nccl" if on_gpu() else "gloo", store=store, rank=rank, world_size=ranks)


def on_any_rank(*flags: bool) -> list[bool]:
    if turn.launched_ranks()[1] == 1:
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.int32)
    torch.distributed.all_reduce(counts, group=_host_group())
    return (counts > 0).tolist()


@functools.cache
def _host_group() -> Any:
    return torch.distributed.new_group(backend="gloo")  # so that agreeing does not wait for the GPU


class Windows:
    """Cuts a run of identical passes into a warm-up, beside the other workers, and timed repeats, alone.

    Make it once the model is built: the peak of memory counts from then on.
    """

    def __init__(self, timing: Timing, fused: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self._timing, self._clock = timing, clock
        self._capturer = capturer_for(device()) if fused else None
        self.capture_seconds = 0.0
        self._passes = self._disturbances = 0
        self._opened: float | None = None
        self._repeats: list[tuple[float, float, int]] = []
        release_memory()
        if on_gpu():
            torch.cuda.reset_peak_memory_stats()

    @property
    def done(self) -> bool:
        return len(self._repeats) >= self._timing.repeats

    def end_pass(self, skipped: bool = False) -> None:
        """A pass that captured a graph, or `skipped` an update, makes its repeat a part of the warm-up."""
        self._passes += 1
        before, self.capture_seconds = self.capture_seconds, self._capturer.seconds if self._capturer else 0.0
        full = self._opened is None or self._clock() - self._opened >= self._timing.seconds
        disturbed, full = on_any_rank(skipped or self.capture_seconds != before, full)
        if not (disturbed or full):
            return
        synchronize()
        if disturbed:
            self._disturbances += 1
            if self._disturbances > MOST_WARM_UP_PASSES:
                raise RuntimeError("the run did not settle: it went on skipping updates or capturing graphs")
            if self._opened is None:
                return
        elif self._opened is None:
            turn.take()
            on_any_rank(True)  # so that all ranks start their clocks together
        else:
            self._repeats.append((self._opened, self._clock(), self._passes))
        self._opened, self._passes = self._clock(), 0

    def summary(self, words: float, updates: int, extra_seconds: float = 0.0) -> dict[str, Any]:
        """For a pass of that many words and updates, which takes `extra_seconds` longer than was timed."""
        rates = [words / ((end - start) / passes + extra_seconds) for start, end, passes in self._repeats]
        return {
            **speeds(rates),
            "ms_per_update": 1000 * words / statistics.median(rates) / updates,
            "words_per_update": words / updates,
            "timed_updates": updates * sum(passes for _, _, passes in self._repeats),
            "timed_spans": [(start, end) for start, end, _ in self._repeats],
        }


def speeds(rates: Sequence[float]) -> dict[str, Any]:
    median = statistics.median(rates)
    return {"words_per_second": median, "spread": (max(rates) - min(rates)) / median, "repeats": rates, **memory()}


def memory() -> dict[str, int | None]:
    """What PyTorch has reserved at most, which counts graphs' pools and the allocator's gaps too."""
    return {"reserved_bytes": torch.cuda.max_memory_reserved() if on_gpu() else None}


def _capturer() -> CudaCapturer:
    capturer = capturer_for(torch.device("cuda", torch.cuda.current_device()))
    assert isinstance(capturer, CudaCapturer)
    return capturer


@contextlib.contextmanager
def capturable() -> Iterator[None]:
    """Graphs cannot be captured on the default stream, and autograd returns to the stream of the forward pass."""
    with torch.cuda.stream(_capturer().backend.stream) if on_gpu() else contextlib.nullcontext():
        yield


def recorded(*stages: Callable[[], Any]) -> list[Callable[[], Any]]:
    """On a GPU, replays of the stages, which must have run once inside `capturable`. They share their memory."""
    if not on_gpu():
        return list(stages)
    torch.cuda.synchronize()
    pool, replays = _capturer().new_pool(), []
    for stage in stages:
        with _capturer().capture(pool) as graph:
            stage()
        replays.append(graph.replay)
    return replays  # type: ignore[return-value]


def run_passes(one_pass: Callable[[], Any], windows: Windows) -> None:
    """Keeps one pass queued behind the one that runs, so that the GPU never waits for the host."""
    previous = None
    while not windows.done:
        one_pass()
        if on_gpu():
            queued = torch.cuda.current_stream().record_event()
            if previous is not None:
                previous.synchronize()
            previous = queued
        windows.end_pass()


def stage_seconds(stages: Sequence[Callable[[], Any]], repeats: int) -> list[list[float]]:
    """Each stage's times when all run in turn, `repeats` times after one round of warm-up."""
    marks = [_mark()]
    for stage in list(stages) * (repeats + 1):
        stage()
        marks.append(_mark())
    synchronize()
    times = [a.elapsed_time(b) / 1000 if on_gpu() else b - a for a, b in itertools.pairwise(marks)]
    return [times[len(stages) + index :: len(stages)] for index in range(len(stages))]


def _mark() -> Any:
    if not on_gpu():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written each second by a copy that is far larger than the cache."""
    source = torch.rand(1 << (28 if on_gpu() else 23), device=device())
    target = torch.empty_like(source)
    (times,) = stage_seconds([lambda: target.copy_(source)], 9)
    return 2 * source.nbytes / statistics.median(times)


def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    """`torch.compile` that fails rather than fall back on eager code, however many shapes it meets."""
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 1024
    return torch.compile(function, fullgraph=True, dynamic=dynamic)
