"""Replays a user's whole training step from CUDA graphs."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from lsaccel.engine.graphs import CudaCapturer, capturer_for, suspended

logger = logging.getLogger("lsaccel")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Any


def graphed(step: Callable[Arguments, Result], *, warmup: int = 1, max_graphs: int = 64) -> Callable[Arguments, Result]:
    """Wraps a function that zeroes gradients, runs forward and backward, and steps the optimizer.

    Every call is one real step. Each shape of the arguments runs as usual `warmup` times, and is then captured and
    replayed; shapes beyond `max_graphs` go on running as usual, as do CPU tensors. A replay runs none of the
    function's Python, so whatever changes between steps must be an argument. Results are detached copies.
    """
    if warmup < 1 or max_graphs < 1:
        raise ValueError(f"warmup and max_graphs must be at least 1, but are {warmup} and {max_graphs}")
    replayer = _Replayer(step, warmup, max_graphs)

    @functools.wraps(step)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return replayer(args, kwargs)

    return wrapped


class _Replayer:
    def __init__(self, step: Callable[..., Any], warmup: int, max_graphs: int) -> None:
        self._step, self._warmup, self._max_graphs = step, warmup, max_graphs
        self._calls = collections.Counter[Hashable]()
        self._graphs: dict[Hashable, _Graph] = {}
        self._stream: torch.cuda.Stream | None = None
        self._pool: Any = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, layout = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_cuda for tensor in tensors):
            return _copies(self._step(*args, **kwargs))
        if not all(tensor.is_cuda and not tensor.requires_grad for tensor in tensors):
            raise ValueError(
                "a graphed step's tensor arguments must all be on the GPU, and none may require a gradient"
            )
        key = (str(layout), *((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in leaves))
        if key not in self._graphs:
            if self._stream is None:
                capturer = capturer_for(tensors[0].device)
                assert isinstance(capturer, CudaCapturer)
                self._capturer, self._stream, self._pool = capturer, capturer.backend.stream, capturer.new_pool()
            self._calls[key] += 1
            if self._calls[key] <= self._warmup or len(self._graphs) == self._max_graphs:
                return _copies(self._run_on(self._stream, args, kwargs))
            self._graphs[key] = self._capture(self._stream, leaves, layout)
        captured = self._graphs[key]
        for place, leaf in zip(captured.inputs, leaves, strict=True):
            if isinstance(place, torch.Tensor):
                place.copy_(leaf)
        captured.graph.replay()
        return _copies(captured.outputs)

    def _run_on(self, stream: torch.cuda.Stream, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Autograd and cuBLAS keep state by stream, so ordinary steps use the one that graphs are captured on."""
        caller = torch.cuda.current_stream(stream.device)
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream), suspended():
                return self._step(*args, **kwargs)
        finally:
            caller.wait_stream(stream)

    def _capture(self, stream: torch.cuda.Stream, leaves: list[Any], layout: Any) -> _Graph:
        inputs = _copies(leaves)
        args, kwargs = tree_unflatten(inputs, layout)
        with self._capturer.capture(self._pool) as graph:
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, self._step(*args, **kwargs))
        if len(self._graphs) + 1 == self._max_graphs:
            logger.warning("captured %d graphs; steps of any further shape will run without one", self._max_graphs)
        return _Graph(graph, inputs, outputs)


def _copies(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)
