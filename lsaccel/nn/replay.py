"""Replays a user's whole training step from CUDA graphs."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from lsaccel.engine.graphs.capture import Capturer, Pool, Recording, capturer_for, suspended
from lsaccel.engine.params.weights import autocast_dtype
from lsaccel.engine.torch_private import tree_flatten, tree_map_only, tree_unflatten, version
from lsaccel.nn.tracing import untraced
from lsaccel.optim.base import BaseOptimizer

logger = logging.getLogger("lsaccel")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_DDP_WARMUP = 11  # DistributedDataParallel times its first ten steps, which a capture does not allow
_MARGIN = 1.25  # over the estimate of a step's memory


class _Graph(NamedTuple):
    recording: Recording
    inputs: list[Any]
    changed_inputs: list[int]  # those that the step writes to
    outputs: Any
    optimizers: list[BaseOptimizer]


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
    _largest: int  # the most elements in a captured step's arguments

    def __init__(self, step: Callable[..., Any], warmup: int, max_graphs: int) -> None:
        self._step, self._warmup, self._max_graphs = step, warmup, max_graphs
        self._calls = collections.Counter[Hashable]()
        self._drop_graphs()

    @untraced
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, layout = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        if (capturer := capturer_for(device)) is None:
            return _copies(self._step(*args, **kwargs))
        if not all(tensor.device.type == device.type and not tensor.requires_grad for tensor in tensors):
            raise ValueError(
                "a graphed step's tensor arguments must all be on the GPU, and none may require a gradient"
            )
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else (type(x), x) for x in leaves]
        key: tuple[Any, ...] = (str(layout), torch.is_grad_enabled(), autocast_dtype(device), *kinds)
        with capturer.turn():
            if key not in self._graphs:
                self._calls[key] += 1
                size, warm = sum(map(torch.numel, tensors)), self._calls[key] > self._warmup
                full = len(self._graphs) == self._max_graphs
                if not full and (not warm or size > self._largest):
                    self._make_room(capturer, size)
                if full or not warm:
                    with capturer.warming_up(), suspended():
                        results = self._step(*args, **kwargs)
                    return _copies(results)
                self._graphs[key] = self._capture(capturer, leaves, layout)
                self._largest = max(self._largest, size)
            return _replay(self._graphs[key], leaves)

    def _drop_graphs(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._pool: Pool | None = None
        self._pool_bytes = self._largest = 0

    def _make_room(self, capturer: Capturer, size: int) -> None:
        """An ordinary or a larger step cannot use the graphs' memory. If both do not fit, capture again later."""
        growth = max(size / max(self._largest, 1), 1.0)
        needed = _MARGIN * self._pool_bytes * growth**2
        if self._graphs and capturer.free_bytes() < needed:
            capturer.release_memory()
            if capturer.free_bytes() < needed:
                self._drop_graphs()
                capturer.release_memory()

    def _capture(self, capturer: Capturer, leaves: list[Any], layout: Any) -> _Graph:
        inputs, outputs, optimizers = _copies(leaves), [], list[Any]()
        versions = _versions(inputs)
        args, kwargs = tree_unflatten(inputs, layout)

        def work() -> Iterator[None]:
            outputs.append(tree_map_only(torch.Tensor, torch.Tensor.detach, self._step(*args, **kwargs)))
            yield from ()

        capturer.release_memory()  # a capture can neither use nor free what the warm-up left in the allocator's cache
        free, self._pool = capturer.free_bytes(), self._pool or capturer.new_pool()
        try:
            with (
                register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)),
                _refusing_ddp() if self._warmup < _DDP_WARMUP else contextlib.nullcontext(),
                torch.autograd.set_multithreading_enabled(False),
                suspended(),
            ):
                recording = capturer.record(self._pool, work())
        except BaseException:  # the pool is now in an unknown state
            self._drop_graphs()
            raise
        self._pool_bytes += max(free - capturer.free_bytes(), 0)
        if len(self._graphs) + 1 == self._max_graphs:
            logger.warning("captured %d graphs; steps of any further shape will run without one", self._max_graphs)
        changed = [index for index, count in _versions(inputs).items() if count != versions[index]]
        return _Graph(recording, inputs, changed, outputs[0], [o for o in optimizers if isinstance(o, BaseOptimizer)])


def _replay(graph: _Graph, leaves: list[Any]) -> Any:
    for optimizer in graph.optimizers:
        optimizer.before_replay()
    for place, leaf in zip(graph.inputs, leaves, strict=True):
        if isinstance(place, torch.Tensor):
            place.copy_(leaf)
    next(graph.recording.replay(), None)
    for index in graph.changed_inputs:
        leaves[index].copy_(graph.inputs[index])
    return _copies(graph.outputs)


@contextlib.contextmanager
def _refusing_ddp() -> Iterator[None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ValueError(
            "graphed cannot capture DistributedDataParallel. Call the step without graphed: "
            "the fused modules replay graphs of their own under it"
        )

    forward, DistributedDataParallel.forward = DistributedDataParallel.forward, refuse  # type: ignore[method-assign]
    try:
        yield
    finally:
        DistributedDataParallel.forward = forward  # type: ignore[method-assign]


def _versions(leaves: list[Any]) -> dict[int, int]:
    tensors = ((index, leaf) for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor))
    return {index: version(tensor) for index, tensor in tensors if not tensor.is_inference()}


def _copies(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)
