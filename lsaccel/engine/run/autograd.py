"""Joins a hand-written forward and backward pass to autograd, as one node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from lsaccel.engine.params.delivery import creating_graph
from lsaccel.engine.params.weights import without_autocast
from lsaccel.engine.torch_private import tree_flatten, tree_unflatten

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
    on: torch.device | None = None,
) -> Any:
    """`used` is as in `Weights.take_gradients`. `on` is the device, where no input or weight may show it."""
    tensors = (*inputs, *weights.tensors())
    with without_autocast(on or tensors[0].device):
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
        leaves, ctx.layout = ([], None) if saved is None else tree_flatten(saved)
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
        token = creating_graph.set(torch.is_grad_enabled())
        with torch.no_grad(), without_autocast(arrived[0].device), contextlib.ExitStack() as afterwards:
            afterwards.callback(creating_graph.reset, token)
            saved = None if ctx.layout is None else tree_unflatten(tensors[: ctx.layout.num_leaves], ctx.layout)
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
