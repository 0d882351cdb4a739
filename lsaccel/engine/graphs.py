"""Captures half a training step in CUDA graphs, to be replayed for any batch of its capacity."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from lsaccel.engine.backend import TorchBackend
from lsaccel.ops.contract import Call

_MOST_ASIDE = 3  # pieces of work in flight on the second branch; each keeps its inputs alive
# Larger work fills the card by itself, and stays on the main branch. Writes to one gradient still keep
# their order: a later one is never the larger, and the second branch waits for the main one.
_MOST_BYTES_ASIDE = 48 << 20


class Pass(Protocol):
    def backward(self) -> Iterator[Any]: ...


class Captured(NamedTuple):
    forward: torch.cuda.CUDAGraph
    segments: list[tuple[torch.cuda.CUDAGraph, Any]]  # of the backward pass, each with the part that it ends on

    def backward(self) -> Iterator[Any]:
        for graph, part in self.segments:
            graph.replay()
            if part is not None:
                yield part


class CapturingBackend(TorchBackend):
    """Records on two streams, so that weight gradients form a second branch of the graph.

    They then fill the multiprocessors that the chain of activation gradients leaves idle.
    """

    def __init__(self, backend: TorchBackend, like: torch.Tensor) -> None:
        super().__init__(backend.torch_device, backend.device)
        self._backend = backend
        self.stream, self._second = _warm_stream(like, priority=-1), _warm_stream(like, priority=0)
        self._in_flight: collections.deque[tuple[torch.cuda.Event, Any]] = collections.deque()

    def execute(self, call: Call, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        self._backend.execute(call, args, outputs)

    @contextlib.contextmanager
    def aside(self, *inputs: torch.Tensor) -> Iterator[None]:
        large = sum(tensor.nbytes for tensor in inputs) > _MOST_BYTES_ASIDE
        if large or torch.cuda.current_stream(self.torch_device) == self._second:
            yield
            return
        self._second.wait_stream(self.stream)
        try:
            with torch.cuda.stream(self._second):
                yield
        finally:
            self._in_flight.append((self._second.record_event(), inputs))
        self.join(_MOST_ASIDE)

    def join(self, leaving: int = 0) -> None:
        """Makes the main branch wait for all but the latest `leaving` pieces of work."""
        while len(self._in_flight) > leaving:
            self.stream.wait_event(self._in_flight.popleft()[0])


class GraphSet:
    """Graphs of which one runs at a time, forward then backward, so that all can share a memory pool."""

    def __init__(self, backend: CapturingBackend) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.captured: dict[Hashable, Captured] = {}
        self._backend = backend

    def capture(self, key: Hashable, start: Callable[[], Pass], segmented: bool) -> Captured:
        """Records `start()` and its backward pass, cut at each pause if `segmented`. Nothing runs."""
        with self._recording() as forward:
            steps = start().backward()
        segments: list[tuple[torch.cuda.CUDAGraph, Any]] = []
        while not segments or segments[-1][1] is not None:
            with self._recording() as graph:
                part = next(steps, None)
                while part is not None and not segmented:
                    part = next(steps, None)
            segments.append((graph, part))
        self.captured[key] = Captured(forward, segments)
        return self.captured[key]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        with recording(self._backend.stream, self.pool) as graph:
            try:
                yield graph
            finally:
                self._backend.join()


@contextlib.contextmanager
def recording(stream: torch.cuda.Stream, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph`, without its synchronising and emptying the allocator's cache each time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        # The relaxed mode lets kernels load on first use, and other threads pin memory.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()


def _warm_stream(like: torch.Tensor, priority: int) -> torch.cuda.Stream:
    """A stream on which cuBLAS has its handle and workspace, which must not come from a graph's pool."""
    stream = torch.cuda.Stream(like.device, priority)
    with torch.cuda.stream(stream):
        square = like.new_zeros(64, 64)
        torch.addmm(square[0], square, torch.mm(square, square))
    stream.synchronize()
    return stream


def idle_pool_bytes(graph_sets: list[GraphSet]) -> int:
    """What the sets' pools hold that `torch.cuda.memory_allocated` does not count."""
    pools = {tuple(graph_set.pool) for graph_set in graph_sets}
    segments = (segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) in pools)
    return sum(segment["total_size"] - segment["allocated_size"] for segment in segments)
