"""Times a whole model's decoding step after `length` tokens, in a graph. A task for a worker.

The state is filled with random numbers, since decoding that many tokens first would take most of the time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.kernels.torch_attention import attend, fastest_backend
from lsaccel.bench.linear_attention.cells import LengthCell
from lsaccel.bench.linear_attention.measuring import dtype_of, random, timed
from lsaccel.bench.linear_attention.model import network_for
from lsaccel.bench.training.workload import DTYPES
from lsaccel.blocks.attention import SelfAttention
from lsaccel.blocks.decoding import Room, Step, at_step, state_shapes, with_branch
from lsaccel.blocks.model import Input
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context, Place, Sublayer
from lsaccel.engine.backend import backend_for
from lsaccel.engine.params.weights import constants
from lsaccel.ops.contract import Backend


def rehearse(cell: LengthCell) -> None:
    with timing.capturable():
        _step(cell._replace(model=cell.model._replace(layers=1)))[0]()
    timing.release_memory()


def measure(cell: LengthCell) -> dict[str, Any]:
    if timing.on_gpu():
        torch.cuda.empty_cache()
    with timing.capturable():
        step, state = _step(cell)
        step()
        return timed(timing.recorded(step)[0], 3 * cell.repeats) | {"bytes": sum(tensor.nbytes for tensor in state)}


def _step(cell: LengthCell) -> tuple[Callable[[], object], list[torch.Tensor]]:
    """From ids to logits, and the state that it reads."""
    network = network_for(cell.model, cell.system == "gla", dtype_of(cell))
    model = network.describe(constants(dtype_of(cell)))
    stack, state = (_pytorch if cell.system == "pytorch" else _lsaccel)(cell, model.decoder.stack)
    ids = torch.arange(cell.sequences, dtype=torch.int32, device=timing.device())
    side, backend = model.decoder._replace(stack=stack), backend_for(ids)
    return lambda: model.head.forward(backend, side.forward(backend, Input(ids), Context(), False)[0]), state


def _lsaccel(cell: LengthCell, stack: Stack) -> tuple[Stack, list[torch.Tensor]]:
    rows, device = cell.sequences, timing.device()
    shapes = state_shapes(stack, Room(rows, rows * cell.length), DTYPES[cell.precision])
    states = {
        place: [torch.randn(shape, dtype=getattr(torch, dtype), device=device) for shape, dtype in own]
        for place, own in shapes.items()
    }
    entries = torch.arange(rows * cell.length, dtype=torch.int32, device=device).view(cell.length, rows)
    index, parents = entries.new_tensor([cell.length - 1]), entries[0]
    step = Step(index, parents, entries[-1], entries.t().expand(2, -1, -1).contiguous())
    return at_step(stack, dict(states), step), [tensor for own in states.values() for tensor in own]


def _pytorch(cell: LengthCell, stack: Stack) -> tuple[Stack, list[torch.Tensor]]:
    caches, kernels = [_cache(cell) for _ in stack.layers], _fastest(cell._replace(model=cell.model._replace(layers=1)))

    def over(sublayer: Sublayer, cache: torch.Tensor) -> Sublayer:
        assert isinstance(sublayer, SelfAttention)

        def branch(backend: Backend, x: torch.Tensor, context: Context, place: Place) -> torch.Tensor:
            qkv = sublayer.qkv.forward(backend, x).view(len(x), 3, -1)
            cache[:, -1] = qkv[:, 1:]
            return sublayer.output.forward(backend, _attend(cell, qkv[:, :1], cache, kernels)[:, 0])

        return with_branch(sublayer, branch)

    layers = [(over(first, cache), *rest) for (first, *rest), cache in zip(stack.layers, caches, strict=True)]
    return stack._replace(layers=layers), caches


def _cache(cell: LengthCell) -> torch.Tensor:
    return random(cell, cell.sequences, cell.length, 2, cell.model.width)


def _attend(cell: LengthCell, query: torch.Tensor, cache: torch.Tensor, kernels: str) -> torch.Tensor:
    return attend(query, cache[:, :, 0], cache[:, :, 1], cell.model.attention_heads, 0.0, False, kernels)


@functools.cache
def _fastest(cell: LengthCell) -> str:
    query = random(cell, cell.sequences, 3, cell.model.width)[:, :1]
    return fastest_backend(functools.partial(_attend, cell, query, _cache(cell)))
