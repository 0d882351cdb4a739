"""Times a function of `lsaccel.nn.functional` beside PyTorch's, eager and compiled. A worker's task.

One graph runs the forward pass on many sets of inputs, together far larger than the cache, and a second runs their
backward passes. So neither launch costs nor cache hits are in anyone's figure.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional as stock

from lsaccel.bench.harness import timing, turn
from lsaccel.bench.kernels.grid import KernelCell
from lsaccel.bench.kernels.torch_attention import attend, usable_backends
from lsaccel.bench.training.workload import DTYPES, SMOOTHING
from lsaccel.nn import functional as fused

_INPUT_BYTES, _MOST_SETS = 400 << 20, 256  # eight times an H100's cache

Function = Callable[..., torch.Tensor]
Stages = list[Callable[[], Any]]


class Case(NamedTuple):
    make: Callable[[], tuple[torch.Tensor, ...]]  # the inputs; those that require a gradient get one
    own: Function
    pytorch: Function
    alternatives: Sequence[Function] = ()  # PyTorch's other ways; the fastest counts


def build_case(cell: KernelCell, rate: float = 0.1) -> Case:
    sizes, device = cell.sizes, timing.device()

    def leaf(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, DTYPES[cell.precision]), device=device, requires_grad=True)

    def ids(end: int) -> torch.Tensor:
        return torch.randint(end, sizes[:1], device=device)

    if cell.group == "dropout":
        return Case(lambda: (leaf(*sizes),), lambda x: fused.dropout(x, rate), lambda x: stock.dropout(x, rate))
    if cell.group == "softmax":
        keys = sizes[-1]
        return Case(
            lambda: (leaf(*sizes), torch.arange(keys, device=device) >= keys - ids(keys // 4)[:, None]),
            lambda x, padding: fused.softmax(x, key_padding_mask=padding),
            lambda x, padding: x.masked_fill(padding[:, None, None], -math.inf).softmax(-1),
        )
    if cell.group == "layer-norm":
        return Case(
            lambda: (leaf(*sizes), leaf(sizes[1]), leaf(sizes[1])),
            lambda x, *norm: fused.layer_norm(x, sizes[1:], *norm),
            lambda x, gain, shift: stock.layer_norm(x, sizes[1:], gain, shift),
        )
    if cell.group == "loss":
        return Case(
            lambda: (leaf(*sizes), ids(sizes[1])),
            functools.partial(fused.cross_entropy, reduction="none", label_smoothing=SMOOTHING),
            lambda x, targets: stock.cross_entropy(x.float(), targets, reduction="none", label_smoothing=SMOOTHING),
        )
    return attention_case(lambda: (leaf(*sizes[:2], 3, *sizes[2:]),), rate, causal=False)


def attention_case(make: Callable[[], tuple[torch.Tensor, ...]], rate: float, causal: bool) -> Case:
    """From packed QKV, against PyTorch's fastest backend for the shape."""

    def pytorch(qkv: torch.Tensor, backend: str) -> torch.Tensor:
        q, k, v = qkv.flatten(2).chunk(3, 2)
        return attend(q, k, v, qkv.shape[3], rate, causal, backend).unflatten(2, qkv.shape[3:])

    (qkv,) = make()
    usable = usable_backends(
        lambda backend: torch.autograd.grad(out := pytorch(qkv, backend), qkv, torch.ones_like(out))
    )
    first, *others = (functools.partial(pytorch, backend=backend) for backend in usable)
    return Case(make, functools.partial(fused.attention, dropout_p=rate, is_causal=causal), first, others)


def measure(cell: KernelCell) -> dict[str, Any]:
    turn.claim((8 if cell.group == "attention" else 3) + 40 * math.prod(cell.sizes) / (1 << 30))
    with timing.capturable():
        case = build_case(cell)
        ways = {"lsaccel": [case.own], "eager": [case.pytorch, *case.alternatives]}
        if cell.compile_mode != "off":
            ways["compiled"] = [timing.compiled(each, cell.compile_mode == "dynamic") for each in ways["eager"]]
        sets = input_sets(case)
        graphs = {name: [both_passes(function, sets) for function in each] for name, each in ways.items()}
        turn.take()
        times = {name: best_seconds(each, cell.repeats, len(sets)) for name, each in graphs.items()}
    return {
        direction: {"compiled_us": None, **{f"{name}_us": 1e6 * seconds[index] for name, seconds in times.items()}}
        for index, direction in enumerate(("forward", "backward"))
    }


def input_sets(case: Case) -> list[tuple[torch.Tensor, ...]]:
    count = math.ceil(_INPUT_BYTES / sum(tensor.nbytes for tensor in case.make())) if timing.on_gpu() else 1
    return [case.make() for _ in range(min(count, _MOST_SETS))]


def both_passes(function: Function, sets: Sequence[tuple[torch.Tensor, ...]]) -> Stages:
    """Replays of the forward passes on all the sets, and of their backward passes."""
    outputs: list[torch.Tensor] = []
    gradients: list[object] = []  # results are kept, or all sets would write to one place in the cache

    def forward() -> None:
        outputs[:] = [function(*inputs) for inputs in sets]

    def backward() -> None:
        wanted = ([tensor for tensor in inputs if tensor.requires_grad] for inputs in sets)
        gradients[:] = map(torch.autograd.grad, outputs, wanted, d_outputs)

    forward()
    d_outputs = [torch.randn_like(output) for output in outputs]
    backward()
    del outputs[:], gradients[:]
    timing.release_memory()
    replay_forward, replay_backward = timing.recorded(forward, backward)
    return [replay_forward, lambda: (replay_backward(), backward)]  # `backward` holds the tensors that the graphs read


def best_seconds(ways: Sequence[Stages], repeats: int, calls: int = 1) -> list[float]:
    """The median time of each stage, for one call, in the fastest of the ways."""
    return min(
        ([statistics.median(each) / calls for each in timing.stage_seconds(way, repeats)] for way in ways), key=sum
    )
