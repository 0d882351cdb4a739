"""The blocks as autograd functions, launched kernel by kernel. Their gradients reach `.grad` the usual way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Input, Side
from lsaccel.blocks.stack import Stack, finish
from lsaccel.blocks.sublayer import Context, Tap
from lsaccel.engine import fp8
from lsaccel.engine.backend import backend_for, draw_seed
from lsaccel.engine.binding import Weights
from lsaccel.engine.loss import Loss
from lsaccel.engine.torch_private import tree_flatten, tree_unflatten
from lsaccel.engine.weights import Bind, compute_dtype, without_autocast
from lsaccel.ops.attention import Spans
from lsaccel.ops.cross_entropy import LOG_SUM_EXP, LOSS, Smoothing, cross_entropy_backward, cross_entropy_forward

# forward(*inputs, keep) -> (output, saved tensors in tuples and lists); backward(d_output, saved) -> input gradients.
# The output may be a tuple of tensors. Its gradient then is one too, with None for those that were not used.
Forward = Callable[..., tuple[Any, Any]]
Backward = Callable[[Any, Any], tuple[Any, ...]]


class BlockWeights(Protocol):
    """The tensors that a block's weights come from, and their gradients after its backward pass."""

    def tensors(self) -> list[torch.Tensor]: ...

    def take_gradients(self, used: Collection[int] | None = None) -> list[torch.Tensor | None]: ...


def run_block(
    forward: Forward,
    backward: Backward,
    weights: BlockWeights,
    *inputs: torch.Tensor,
    used: Collection[int] | None = None,
) -> Any:
    """Joins a hand-written forward and backward pass to autograd. `used` is as in `Weights.take_gradients`."""
    tensors = (*inputs, *weights.tensors())
    with without_autocast(tensors[0].device):
        if needs_gradients(tensors):
            *outputs, _ = _Block.apply(forward, backward, weights, used, len(inputs), *tensors)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        with torch.no_grad():
            return forward(*inputs, False)[0]


def needs_gradients(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Forward, backward: Backward, weights: BlockWeights, used: Any, count: int, *tensors: Any
    ) -> tuple[torch.Tensor, ...]:
        output, saved = forward(*tensors[:count], True)
        leaves, ctx.layout = tree_flatten(saved)
        link = tensors[0].new_empty(0)  # an output that only `_NoSecondDerivative` uses
        # The weights are saved too, so that autograd notices a change to them before the backward pass.
        ctx.save_for_backward(*leaves, *tensors[count:], link)
        ctx.set_materialize_grads(False)
        ctx.run_backward, ctx.weights, ctx.used = backward, weights, used
        return (*output, link) if isinstance(output, tuple) else (output, link)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor | None) -> tuple[Any, ...]:
        tensors, arrived = ctx.saved_tensors, [gradient for gradient in d_outputs if gradient is not None]
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        with torch.no_grad(), without_autocast(arrived[0].device):
            saved = tree_unflatten(tensors[: ctx.layout.num_leaves], ctx.layout)
            d_output = tuple(gradient if gradient is None else gradient.contiguous() for gradient in d_outputs[:-1])
            d_inputs = ctx.run_backward(d_output[0] if len(d_output) == 1 else d_output, saved)
            gradients = (*d_inputs, *ctx.weights.take_gradients(ctx.used))
        if torch.is_grad_enabled():
            gradients = _NoSecondDerivative.apply(gradients, tensors[-1], *arrived)
        return (None, None, None, None, None, *gradients)


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them raises by whichever route."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Any, ...], *causes: torch.Tensor) -> tuple[Any, ...]:
        return tuple(gradient if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "lsaccel's fused layers cannot be differentiated twice; "
            "use the toolkit's own layers for gradient penalties and other second derivatives"
        )


def run_side(
    side: Side,
    weights: Weights,
    given: Input,
    context: Context,
    memory: torch.Tensor | None = None,
    taps: Sequence[Tap] = (),
    used: Collection[int] | None = None,
) -> Any:
    """The side's output, `[rows, width]`. With `taps`, a pair of that and the stream there, `[taps, rows, width]`."""
    projection = side.stack.memory
    if projection is not None and (memory is None or context.cross_spans is None):
        raise ValueError("cross-attention needs the encoder's output")
    inputs = [x for x in (given.features, None if projection is None else memory) if x is not None]
    backend, from_features = backend_for(inputs[0] if given.ids is None else given.ids), given.features is not None
    given = given._replace(features=None)  # what the backward pass needs must go through autograd's saved tensors

    def forward(*arguments: Any) -> tuple[Any, Any]:
        *tensors, keep = arguments
        memory = None if projection is None else tensors[-1]
        memory_kv = None if projection is None else projection.forward(backend, memory)
        own = dataclasses.replace(context, memory_kv=memory_kv, taps=dict.fromkeys(taps))
        output, saved = side.forward(backend, Input(features=tensors[0]) if from_features else given, own, keep)
        kept = saved, memory, None if side.stack.recompute else memory_kv
        return (output, torch.stack(list(own.taps.values()))) if taps else output, kept

    def backward(d_output: Any, kept: Any) -> tuple[torch.Tensor, ...]:
        saved, memory, memory_kv = kept
        if projection is not None and memory_kv is None:
            memory_kv = projection.forward(backend, memory)
        own = dataclasses.replace(context, memory_kv=memory_kv)
        own.d_memory_kv = None if projection is None else torch.empty_like(memory_kv)
        if taps:
            d_output, d_taps = d_output
            own.d_taps = {} if d_taps is None else dict(zip(taps, d_taps, strict=True))
            d_output = torch.zeros_like(d_taps[0]) if d_output is None else d_output
        d_x = finish(side.backward(backend, d_output, given, saved, own))
        d_memory = [] if projection is None else [projection.backward(backend, memory, own.d_memory_kv)]
        return (*[d_x] * from_features, *d_memory)

    dtype = weights.dtype
    return run_block(forward, backward, weights, *(x.to(dtype or x.dtype).contiguous() for x in inputs), used=used)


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
    weights = Weights(compute_dtype(x) if torch.is_autocast_enabled(x.device.type) else None)
    stack = describe(weights)
    if not stack.layers and stack.final_norm is None:
        return x
    context = Context(spans, draw_seed(x.device) if training else None, cross_spans=cross_spans)
    memory = None if memory is None else memory.to(weights.dtype or x.dtype)
    side = fp8.side_with_fp8(Side(None, stack), len(x)) if fp8.take_request() else Side(None, stack)
    return run_side(side, weights, Input(features=x), context, memory)


def run_embedding(
    describe: Callable[[Bind], Embedding], ids: torch.Tensor, positions: torch.Tensor | None, *, training: bool
) -> torch.Tensor:
    """`[rows, width]` embeddings of `[rows]` ids, in the table's type. A negative id gives zeros."""
    weights = Weights()
    embedding = describe(weights)
    context = Context(seed=draw_seed(ids.device) if training and embedding.dropout else None)
    given = Input(ids.int(), None if positions is None else positions.int())
    return run_side(Side(embedding, Stack([], pre_norm=False)), weights, given, context)


def run_loss(
    describe: Callable[[Bind], Linear],
    features: torch.Tensor,
    targets: torch.Tensor,
    smoothing: Smoothing,
    scale: float,
) -> torch.Tensor:
    """The summed loss of `features * scale`, `[rows, width]`, under a projection. Targets are as in `engine.batch`."""
    weights, backend = Weights(compute_dtype(features)), backend_for(features)
    projection, heads, in_fp8 = describe(weights), [], fp8.take_request()

    def forward(x: torch.Tensor, keep: bool) -> tuple[torch.Tensor, tuple[()]]:
        heads.append(Loss(backend, projection, x.detach(), targets, smoothing, scale, in_fp8))
        heads[0].forward(totals := x.new_empty(LOG_SUM_EXP, dtype=torch.promote_types(x.dtype, torch.float32)))
        return totals[LOSS].clone(), ()

    def backward(d_loss: torch.Tensor, _: object) -> tuple[torch.Tensor]:
        for handle in weights.groups:
            handle.gradient = torch.empty_like(handle.value) if handle.trainable else None
        return (heads[0].backward(d_loss),)

    return run_block(forward, backward, weights, features.to(weights.dtype).contiguous())


def cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, smoothing: Smoothing, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's fp32 loss, and the op's `[4, rows]` results, which carry no gradient."""
    backend, operands = backend_for(logits), (smoothing, ignore_index)

    def forward(logits: torch.Tensor, keep: bool) -> tuple[Any, Any]:
        ids = targets.int()
        results = cross_entropy_forward(backend, logits, ids, *operands)
        return (results[LOSS].clone(), results), (logits, ids, results)

    def backward(d_outputs: Any, saved: Any) -> tuple[torch.Tensor]:
        logits, ids, results = saved
        return (cross_entropy_backward(backend, d_outputs[0], logits, ids, results, *operands),)

    losses, results = run_block(forward, backward, Weights(), logits)
    return losses, results.detach()
