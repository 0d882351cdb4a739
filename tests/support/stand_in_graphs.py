"""A capturer that really records and replays on the CPU, so that graph logic is tested without a GPU.

As with CUDA graphs, captured work does not run, a replay runs none of the Python that launched it, tensors keep their
addresses, reading a value during capture is an error, and the recordings of one pool overwrite each other's memory.
In a command's prelude: ``from tests.support import stand_in_graphs; stand_in_graphs.install()``.
"""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lsaccel.engine.backend import ReferenceBackend, TorchBackend
from lsaccel.engine.graphs import capture

_ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided")


class Graph:
    def __init__(self, capturer, pool, recording):
        self.launches = []
        self._capturer, self._pool, self._recording = capturer, pool, recording

    def replay(self):
        assert self._capturer.graph is None, "a graph was replayed during a capture"
        memory = self._pool.handle
        if memory["last"] is not self._recording:
            for tensor in memory["last"]:
                _poison(tensor)
            memory["last"] = self._recording
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for launch in self.launches:
                launch()
        self._capturer.replays += 1


class _RecordingBackend(TorchBackend):
    def __init__(self, capturer, backend):
        super().__init__(backend.torch_device, backend.device)
        self._capturer, self._backend = capturer, backend

    def execute(self, call, args, outputs):
        self._capturer.graph.launches.append(functools.partial(self._backend.execute, call, args, outputs))


class _RecordingMode(TorchDispatchMode):
    """Records torch's own operations, such as matrix products and copies."""

    def __init__(self, graph, allocations):
        super().__init__()
        self._launches, self._allocations = graph.launches, allocations

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, schema, name = kwargs or {}, operation._schema, operation.overloadpacket.__name__
        if name in ("_local_scalar_dense", "item", "nonzero", "equal", "is_nonzero"):
            raise RuntimeError(f"{name} reads the device, which is not permitted during a capture")
        if schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            self._launches.append(functools.partial(operation, *args, **kwargs))
            written = [kwargs[each.name] for each in schema.arguments if each.is_out] or args[:1]
            return None if not schema.returns else written[0] if len(written) == 1 else tuple(written)
        given = {_memory(tensor) for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)}
        result = self._outline(operation, args, kwargs) if name in ("index_select", "gather", "index") else None
        result = operation(*args, **kwargs) if result is None else result
        fresh = [tensor for tensor in tree_leaves(result) if torch.is_tensor(tensor) and _memory(tensor) not in given]
        if fresh and name not in _ALLOCATIONS:
            self._launches.append(functools.partial(_run_into, fresh, operation, args, kwargs))
        self._allocations += map(_poison, fresh)
        return result

    def _outline(self, operation, args, kwargs):
        """Indices hold junk during a capture, so the result's shape comes from zeros."""
        zeroed = torch.utils._pytree.tree_map_only(torch.Tensor, torch.zeros_like, args)
        return operation(*zeroed, **kwargs)


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _poison(tensor):
    tensor.untyped_storage().fill_(0xFF)
    return tensor


def _run_into(outputs, operation, args, kwargs):
    for output, value in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
        output.copy_(value)


class StandInCapturer(capture.Capturer):
    """Counts its `captures` and `replays`, in graphs. `backend` runs the kernels at each replay."""

    def __init__(self, backend=None):
        super().__init__(_RecordingBackend(self, backend or ReferenceBackend()))
        self.graph = self._allocations = None
        self.captures = self.replays = 0

    def new_pool(self):
        return capture.Pool({"last": []})

    def record(self, pool, work):
        self._allocations = []
        try:
            return super().record(pool, work)
        finally:
            self._allocations = None

    @contextlib.contextmanager
    def capture(self, pool):
        allocations = [] if self._allocations is None else self._allocations
        self.graph = Graph(self, pool, allocations)
        self.captures += 1
        try:
            with _RecordingMode(self.graph, allocations):
                yield self.graph
        finally:
            self.graph = None


def install(set_attribute=setattr, backend=None):
    capturer = StandInCapturer(backend)
    set_attribute(capture, "_default_capturer", lambda device: capturer)
    return capturer


@pytest.fixture
def stand_in_capturer(monkeypatch):
    return install(monkeypatch.setattr)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """A device on which the engine replays graphs: the stand-in's, or real ones."""
    if request.param == "cpu":
        install(monkeypatch.setattr)
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
