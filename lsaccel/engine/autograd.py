"""The blocks as autograd functions: the general path, whose gradients reach `.grad` the usual way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import backend_for, draw_seed
from lsaccel.engine.weights import Bind, compute_dtype, stacked
from lsaccel.ops.attention import Spans
from lsaccel.ops.contract import Parameter
from lsaccel.ops.cross_entropy import LOSS, Smoothing, cross_entropy_backward, cross_entropy_forward

# forward(*inputs, keep) -> (output, saved tensors in tuples and lists); backward(d_output, saved) -> input gradients
Forward = Callable[..., tuple[torch.Tensor, Any]]
Backward = Callable[[torch.Tensor, Any], tuple[Any, ...]]


class Weights:
    """A `Bind` that remembers which tensors stand behind each handle."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self._dtype = dtype
        self.groups: list[tuple[tuple[torch.Tensor, ...], Parameter]] = []

    def __call__(self, *tensors: torch.Tensor) -> Parameter | None:
        if tensors[0] is None:
            return None
        value = stacked(tensors)
        handle = Parameter(value.to(self._dtype or value.dtype), any(tensor.requires_grad for tensor in tensors))
        self.groups.append((tensors, handle))
        return handle

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensors, _ in self.groups for tensor in tensors]

    def take_gradients(self) -> list[torch.Tensor | None]:
        """One gradient for each of `tensors()`. It leaves the handles ready for another backward pass."""
        gradients: list[torch.Tensor | None] = []
        for tensors, handle in self.groups:
            if handle.gradient is None or len(tensors) == 1:
                gradients += [handle.gradient] * len(tensors)
            else:
                gradients += handle.gradient.split([len(tensor) for tensor in tensors])
            handle.gradient, handle.filled = None, False
        return gradients


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, backward: Backward, weights: Weights, count: int, *tensors: Any) -> Any:
        output, saved = forward(*tensors[:count], True)
        leaves, ctx.layout = tree_flatten(saved)
        # The weights are saved too, so that autograd notices a change to them before the backward pass.
        ctx.save_for_backward(*leaves, *tensors[count:])
        ctx.run_backward, ctx.weights = backward, weights
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[Any, ...]:
        saved = tree_unflatten(ctx.saved_tensors[: ctx.layout.num_leaves], ctx.layout)
        with torch.autocast(d_output.device.type, enabled=False):
            d_inputs = ctx.run_backward(d_output.contiguous(), saved)
        return (None, None, None, None, *d_inputs, *ctx.weights.take_gradients())


def run_block(forward: Forward, backward: Backward, weights: Weights, *inputs: torch.Tensor) -> torch.Tensor:
    """Joins a hand-written forward and backward pass to autograd."""
    tensors = (*inputs, *weights.tensors())
    with torch.autocast(tensors[0].device.type, enabled=False):
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _Block.apply(forward, backward, weights, len(inputs), *tensors)
        with torch.no_grad():
            return forward(*inputs, False)[0]


def run_stack(
    describe: Callable[[Bind], Stack],
    x: torch.Tensor,
    spans: Spans,
    *,
    training: bool,
    memory: torch.Tensor | None = None,
    cross_spans: Spans | None = None,
) -> torch.Tensor:
    """Runs layers over `x`, `[rows, width]`, attending to `memory`, `[source rows, source width]`."""
    backend, dtype = backend_for(x), compute_dtype(x)
    weights = Weights(dtype if torch.is_autocast_enabled(x.device.type) else None)
    stack = describe(weights)
    projection = stack.memory
    if projection is not None and (memory is None or cross_spans is None):
        raise ValueError("cross-attention needs the encoder's output")
    if not stack.layers and stack.final_norm is None:
        return x
    seed = draw_seed(x.device) if training else None

    def forward(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, Any]:
        memory = None if projection is None else rest[0]
        memory_kv = None if projection is None else projection.forward(backend, memory)
        context = Context(spans, seed, cross_spans=cross_spans, memory_kv=memory_kv)
        output, tape = stack.forward(backend, x, context, keep=rest[-1])
        return output, (tape, memory, memory_kv)

    def backward(d_output: torch.Tensor, saved: Any) -> tuple[torch.Tensor, ...]:
        tape, memory, memory_kv = saved
        if projection is None:
            return (stack.backward(backend, d_output, tape, Context(spans, seed)),)
        context = Context(spans, seed, 0, cross_spans, memory_kv, torch.empty_like(memory_kv))
        d_x = stack.backward(backend, d_output, tape, context)
        return d_x, projection.backward(backend, memory, context.d_memory_kv)

    inputs = (x,) if projection is None or memory is None else (x, memory)
    return run_block(forward, backward, weights, *(tensor.to(dtype).contiguous() for tensor in inputs))


def run_embedding(
    describe: Callable[[Bind], Embedding], ids: torch.Tensor, positions: torch.Tensor | None, *, training: bool
) -> torch.Tensor:
    """`[rows, width]` embeddings of `[rows]` ids, in the table's type. A negative id gives zeros."""
    weights = Weights()
    embedding, backend = describe(weights), backend_for(ids)
    context = Context(seed=draw_seed(ids.device) if training and embedding.dropout else None)
    ids, positions = ids.int(), None if positions is None else positions.int()

    def backward(d_output: torch.Tensor, saved: Any) -> tuple[()]:
        embedding.backward(backend, d_output, ids, positions, saved, context)
        return ()

    return run_block(lambda keep: embedding.forward(backend, ids, positions, context), backward, weights)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, ...]:
        results = cross_entropy_forward(backend_for(logits), logits, targets, *settings)
        ctx.save_for_backward(logits, targets, results)
        ctx.mark_non_differentiable(results)
        ctx.settings = settings
        return results[LOSS].clone(), results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: torch.Tensor, _: Any) -> tuple[Any, ...]:
        logits, targets, results = ctx.saved_tensors
        d_logits = cross_entropy_backward(backend_for(logits), d_loss, logits, targets, results, *ctx.settings)
        return d_logits, None, None, None


def cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, smoothing: Smoothing, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's fp32 loss, and the op's `[4, rows]` results, which carry no gradient."""
    return _CrossEntropy.apply(logits, targets.int(), smoothing, ignore_index)
