"""Records launches in CUDA graphs, and replays them. All of lsaccel's graphs are made here."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch

from lsaccel.engine.backend import TorchBackend, backend_for, is_capturing
from lsaccel.engine.torch_private import raw_stream
from lsaccel.ops.contract import Call

_MOST_ASIDE = 3  # pieces of work in flight on the second branch; each keeps its inputs alive
# Larger work fills the card by itself, and stays on the main branch. Writes to one gradient still keep
# their order: a later one is never the larger, and the second branch waits for the main one.
_MOST_BYTES_ASIDE = 48 << 20
_END = object()

_creating = threading.Lock()
_suspended = ContextVar("suspended", default=False)


class Graph(Protocol):
    def replay(self) -> None: ...


class Pool:
    """Memory for recordings of which only one is under way at a time. After a failed capture, drop it with them all."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Recording(NamedTuple):
    """A generator's launches: a graph for each stretch between its yields, with the value that it ends on."""

    graphs: list[tuple[Graph, object]]

    def replay(self) -> Iterator[Any]:
        """Acts as the generator did, and runs none of its Python."""
        for graph, value in self.graphs:
            graph.replay()
            if value is not _END:
                yield value


class Capturer:
    """Makes recordings on one device. A subclass supplies the graphs themselves."""

    def __init__(self, backend: TorchBackend) -> None:
        self.backend = backend  # what recorded work launches on
        self.seconds = 0.0  # spent capturing

    def new_pool(self) -> Pool:
        raise NotImplementedError

    def capture(self, pool: Pool) -> contextlib.AbstractContextManager[Graph]:
        """Work that is launched inside this context goes into one graph, and does not run."""
        raise NotImplementedError

    def turn(self) -> contextlib.AbstractContextManager[object]:
        """Graphs share their buffers between calls, so threads and streams use them one after another."""
        return contextlib.nullcontext()

    def warming_up(self) -> contextlib.AbstractContextManager[object]:
        """For an ordinary run of other people's code that is to be captured later."""
        return contextlib.nullcontext()

    def free_bytes(self) -> int:
        """What could still be allocated outside the pools."""
        return sys.maxsize

    def idle_bytes(self) -> int:
        """What the pools hold that `torch.cuda.memory_allocated` does not count."""
        return 0

    def release_memory(self) -> None:
        """Gives the pools of dropped graphs back to the driver."""

    def record(self, pool: Pool, work: Iterator[object]) -> Recording:
        began, graphs = time.perf_counter(), list[tuple[Graph, object]]()
        while not graphs or graphs[-1][1] is not _END:
            with self.capture(pool) as graph:
                graphs.append((graph, next(work, _END)))
        self.seconds += time.perf_counter() - began
        return Recording(graphs)


class BranchingBackend(TorchBackend):
    """Launches on two streams, so that weight gradients form a second branch of the graph.

    They then fill the multiprocessors that the chain of activation gradients leaves idle.
    """

    def __init__(self, backend: TorchBackend) -> None:
        super().__init__(backend.torch_device, backend.device)
        self._backend = backend
        self.stream, self.second = (torch.cuda.Stream(self.torch_device, priority) for priority in (-1, 0))
        self._in_flight: collections.deque[tuple[torch.cuda.Event, Any]] = collections.deque()

    def execute(self, call: Call, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        self._backend.execute(call, args, outputs)

    @contextlib.contextmanager
    def aside(self, *inputs: torch.Tensor) -> Iterator[None]:
        large = sum(tensor.nbytes for tensor in inputs) > _MOST_BYTES_ASIDE
        if large or torch.cuda.current_stream(self.torch_device) == self.second:
            yield
            return
        self.second.wait_stream(self.stream)
        try:
            with torch.cuda.stream(self.second):
                yield
        finally:
            self._in_flight.append((self.second.record_event(), inputs))
        self.join(_MOST_ASIDE)

    def join(self, leaving: int = 0) -> None:
        """Makes the main branch wait for all but the latest `leaving` pieces of work."""
        while len(self._in_flight) > leaving:
            self.stream.wait_event(self._in_flight.popleft()[0])


class CudaCapturer(Capturer):
    backend: BranchingBackend

    def __init__(self, device: torch.device) -> None:
        super().__init__(BranchingBackend(backend_for(torch.empty(0, device=device))))
        self._device = device
        self._pools = weakref.WeakSet[Pool]()
        self._measured: tuple[object, int] = (None, 0)
        self._lock = threading.RLock()
        self._last_stream = torch.cuda.current_stream(device)
        self._has_own_allocator = torch.cuda.get_allocator_backend() == "native"
        # From torch 2.12, destroying a graph frees its stream's cuBLAS workspace, which other graphs still use.
        # Memory from a pool that is never released, and serves nothing else, stays valid for them.
        with torch.cuda.device(device):
            usable = self._has_own_allocator and torch.__version__ >= "2.11"
            self._workspaces = torch.cuda.MemPool() if usable else None

    def new_pool(self) -> Pool:
        pool = Pool(torch.cuda.graph_pool_handle())
        self._pools.add(pool)
        return pool

    @contextlib.contextmanager
    def capture(self, pool: Pool) -> Iterator[torch.cuda.CUDAGraph]:
        # Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        self._prepare_cublas()
        with _without_garbage_collection(), torch.cuda.stream(self.backend.stream):
            # The relaxed mode lets kernels load on first use, and other threads pin memory.
            graph.capture_begin(pool.handle, capture_error_mode="relaxed")
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self.backend.join()
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            self.backend.join()
            graph.capture_end()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            if raw_stream(self._device.index) != self._last_stream.cuda_stream:
                earlier, self._last_stream = self._last_stream, torch.cuda.current_stream(self._device)
                self._last_stream.wait_stream(earlier)
            yield

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        # Autograd and cuBLAS keep state by stream and by thread, so both are the ones that the capture will use.
        self._prepare_cublas()
        caller, stream = torch.cuda.current_stream(self._device), self.backend.stream
        try:
            with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            caller.wait_stream(stream)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        share = torch.cuda.get_per_process_memory_fraction(self._device)
        return min(free, int(share * total) - torch.cuda.memory_reserved(self._device))

    def idle_bytes(self) -> int:
        state = (self.seconds, len(self._pools))
        if self._has_own_allocator and state != self._measured[0]:  # cudaMallocAsync keeps no such account
            pools = {tuple(pool.handle) for pool in self._pools}
            segments = (each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) in pools)
            self._measured = state, sum(segment["total_size"] - segment["allocated_size"] for segment in segments)
        return self._measured[1]

    def release_memory(self) -> None:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()

    def _prepare_cublas(self) -> None:
        """cuBLAS needs its handle before a capture, and a workspace that does not come from a graph's pool."""
        pool, caller = self._workspaces, torch.cuda.current_stream(self._device)
        with contextlib.nullcontext() if pool is None else torch.cuda.use_mem_pool(pool, self._device):
            for stream in (self.backend.stream, self.backend.second):
                stream.wait_stream(caller)
                with torch.cuda.stream(stream):
                    square = torch.empty(64, 64, dtype=torch.float16, device=self._device)
                    torch.addmm(square[0], square, torch.mm(square, square))
                caller.wait_stream(stream)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting another model's graphs would break a capture that is under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _default_capturer(device: torch.device) -> Capturer | None:
    return CudaCapturer(device) if device.type == "cuda" else None


def capturer_for(device: torch.device) -> Capturer | None:
    """None where work must be launched as usual: on a CPU, inside another capture, and under `suspended`."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if _suspended.get() or is_capturing(device):
        return None
    with _creating:  # threads that each made a capturer would not take turns
        return _default_capturer(device)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For work that is about to be captured as a whole, so that its parts make no graphs of their own."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def taking_turns(capturer: Capturer | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if capturer is None else capturer.turn()
