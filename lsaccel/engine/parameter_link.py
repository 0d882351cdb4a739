"""Spares a stage the host time of showing autograd hundreds of parameters at every call.

One lasting autograd node stands for them all, and hands out their gradients. Where a trainer runs an ordinary backward
pass over flat buffers, the stage copies its gradients there itself, and the node has nothing to do.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from lsaccel.engine.binding import FixedWeights
from lsaccel.engine.flat import FlatParameters
from lsaccel.engine.torch_private import foreach_add, foreach_copy, function_of, gradient_hooks, versions

_GRAD = operator.attrgetter("grad")
_LARGEST_FLOAT = torch.finfo(torch.float32).max
_receivers = ContextVar[Sequence[FlatParameters]]("receivers", default=())


def backward_into(flats: Sequence[FlatParameters], loss: torch.Tensor, scale: float | None = None) -> None:
    """`(scale * loss).backward()`, for parameters in `flats`. It runs on this thread, as it is only a few launches."""
    gradient = None
    if scale is not None and loss.dtype == torch.float32 and loss.dim() == 0 and abs(scale) <= _LARGEST_FLOAT:
        gradient = torch.full_like(loss, scale)  # one launch, where the product and its gradient take three
    elif scale is not None:
        loss = scale * loss
    token = _receivers.set(flats)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward(gradient, inputs=_leaves_left_to_autograd(loss))
    finally:
        _receivers.reset(token)


def _leaves_left_to_autograd(loss: torch.Tensor) -> list[torch.Tensor] | None:
    """Naming these keeps autograd from visiting each linked parameter, to add nothing. None names every leaf."""
    leaves, waiting, seen, any_linked = [], list[Any]([loss.grad_fn]), {None}, False
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        function = function_of(node)
        if function is _Link and (link := node.link()) is not None and link.can_deliver():
            leaves.append(link.anchor)
            any_linked = True
        elif function is not None and not function.__module__.startswith("lsaccel."):
            return None  # it may run a backward pass of its own, as checkpointing does, which `inputs` forbids
        elif hasattr(node, "variable"):
            leaves.append(node.variable)
        else:
            waiting += [below for below, _ in node.next_functions]
    return [leaf for leaf in leaves if leaf.requires_grad] if any_linked else None


class ParameterLink:
    """It keeps autograd's nodes for the parameters alive, which a later capture of the whole model would trip over."""

    def __init__(self, weights: FixedWeights) -> None:
        self.weights, self.parameters = weights, weights.tensors()
        self.anchor = torch.zeros((), requires_grad=True)  # a leaf that only the link leads to
        self.tensor = _Link.apply(self, self.anchor, *self.parameters)
        self._hooks = [hooks for parameter in self.parameters for hooks in gradient_hooks(parameter)]
        self._routes: tuple[Sequence[FlatParameters], list[Any] | None] = ((), None)

    def for_one_pass(self) -> LinkedWeights:
        return LinkedWeights(self)

    def can_deliver(self) -> bool:
        """Whether the gradients can reach `.grad` without autograd, and nobody could tell."""
        flats = _receivers.get()
        if flats is not self._routes[0]:
            self._routes = flats, self._routes_to(flats)
        return self._routes[1] is not None and not any(self._hooks)

    def deliver(self) -> None:
        assert self._routes[1] is not None
        parameters, sources, views = self._routes[1]
        present = list(map(_GRAD, parameters))
        held = [index for index, gradient in enumerate(present) if gradient is not None]
        for index in (index for index in held if present[index].is_sparse):
            parameters[index].grad = present[index] = present[index].to_dense()
        if held:
            foreach_add([present[index] for index in held], [sources[index] for index in held])
        if fresh := [index for index, gradient in enumerate(present) if gradient is None]:
            foreach_copy([views[index] for index in fresh], [sources[index] for index in fresh])
        for index in fresh:
            parameters[index].grad = views[index]

    def _routes_to(self, flats: Sequence[FlatParameters]) -> list[Any] | None:
        """Each trainable parameter, its gradient as the graphs write it, and its place in the flat buffers."""
        views = {
            id(parameter): view
            for flat in flats
            if flat.intact()
            for parameter, view in zip(flat.parameters, flat.gradient_views, strict=True)
        }
        pieces = [
            (weight, gradient) for weight, gradient in self.weights.written() if getattr(weight, "requires_grad", True)
        ]
        ids = {id(weight) for weight, _ in pieces}
        if len(ids) < len(pieces) or not ids <= views.keys():  # a weight is used twice, sliced, or not in the buffers
            return None
        return [*zip(*pieces, strict=True), [views[id(weight)] for weight, _ in pieces]]


class LinkedWeights:
    """What `run_block` takes in the place of the weights themselves."""

    def __init__(self, link: ParameterLink) -> None:
        self._link, self._versions = link, versions(link.parameters)

    def tensors(self) -> list[torch.Tensor]:
        return [self._link.tensor]

    def take_gradients(self, used: Collection[int] | None = None) -> list[torch.Tensor | None]:
        if versions(self._link.parameters) != self._versions:
            raise RuntimeError(
                "a weight needed for gradient computation has been modified by an inplace operation since the "
                "forward pass; run the backward pass before changing it"
            )
        if not self._link.can_deliver():
            return [self._link.weights.copy_of_gradients()]
        self._link.deliver()
        return [None]


class _Link(torch.autograd.Function):
    """Its output stands for all the parameters, laid out as `FixedWeights` lays out their gradients."""

    @staticmethod
    def forward(ctx: Any, link: ParameterLink, anchor: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.link, ctx.weights = weakref.ref(link), link.weights
        ctx.set_materialize_grads(False)
        return link.weights.copy_of_gradients().new_zeros(()).expand(link.weights.gradient_size)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor | None) -> tuple[Any, ...]:
        if gradients is None:
            return (None,) * len(ctx.needs_input_grad)
        return (None, None, *ctx.weights.by_tensor(ctx.weights.written(gradients)))
