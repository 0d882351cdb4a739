"""Spares a stage the host time of showing autograd hundreds of parameters at every call.

One lasting autograd node stands for them all, and hands out their gradients. Where a trainer runs an ordinary backward
pass over flat buffers, the stage copies its gradients there itself, and the node has nothing to do.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from lsaccel.engine.binding import FixedWeights
from lsaccel.engine.flat import FlatParameters
from lsaccel.engine.torch_private import foreach_add, foreach_copy, gradient_hooks, versions

_GRAD = operator.attrgetter("grad")
_receivers = ContextVar[Sequence[FlatParameters]]("receivers", default=())


@contextlib.contextmanager
def accumulating_into(flats: Sequence[FlatParameters]) -> Iterator[None]:
    """For a `backward()` that adds to every `.grad`. It runs on this thread, since it is only a few launches."""
    token = _receivers.set(flats)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _receivers.reset(token)


class ParameterLink:
    """It keeps autograd's nodes for the parameters alive, which a later capture of the whole model would trip over."""

    def __init__(self, weights: FixedWeights) -> None:
        self.weights, self.parameters = weights, weights.tensors()
        self.tensor = _Link.apply(weights, *self.parameters)
        self._hooks = [hooks for parameter in self.parameters for hooks in gradient_hooks(parameter)]
        self._routes: tuple[Sequence[FlatParameters], list[Any] | None] = ((), None)

    def for_one_pass(self) -> LinkedWeights:
        return LinkedWeights(self)

    def deliver(self) -> bool:
        """Adds the gradients to `.grad` without autograd, if nobody could tell."""
        flats = _receivers.get()
        if flats is not self._routes[0]:
            self._routes = flats, self._routes_to(flats)
        if self._routes[1] is None or any(self._hooks):
            return False
        parameters, sources, views = self._routes[1]
        present = list(map(_GRAD, parameters))
        held = [index for index, gradient in enumerate(present) if gradient is not None]
        if any(present[index].is_sparse for index in held):
            return False
        if held:
            foreach_add([present[index] for index in held], [sources[index] for index in held])
        if fresh := [index for index, gradient in enumerate(present) if gradient is None]:
            foreach_copy([views[index] for index in fresh], [sources[index] for index in fresh])
        for index in fresh:
            parameters[index].grad = views[index]
        return True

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
        return [None if self._link.deliver() else self._link.weights.copy_of_gradients()]


class _Link(torch.autograd.Function):
    """Its output stands for all the parameters, laid out as `FixedWeights` lays out their gradients."""

    @staticmethod
    def forward(ctx: Any, weights: FixedWeights, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.weights = weights
        ctx.set_materialize_grads(False)
        return weights.copy_of_gradients().new_zeros(()).expand(weights.gradient_size)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor | None) -> tuple[Any, ...]:
        if gradients is None:
            return (None,) * len(ctx.needs_input_grad)
        return (None, *ctx.weights.by_tensor(ctx.weights.written(gradients)))
