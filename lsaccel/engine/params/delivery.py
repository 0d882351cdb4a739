"""The one route by which a backward pass's gradients reach `.grad`.

Autograd sees the parameters, so `autograd.grad`, `backward(inputs=...)` and hooks work as on any other graph. Where
nobody could tell the difference, the gradients go straight into the flat buffers and autograd has nothing to do.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Generator, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from lsaccel.blocks.stack import finish
from lsaccel.engine.params.gradients import Gradients
from lsaccel.engine.torch_private import accumulates_every_leaf, function_of, versions

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_private = ContextVar("private", default=False)
creating_graph = ContextVar("creating graph", default=False)  # in a backward pass under `create_graph`
_skipped_links = ContextVar[Collection["Link"]]("skipped links", default=())


@contextlib.contextmanager
def loss_is_private(private: bool = True) -> Iterator[None]:
    """A trainer's promise that it will call `backward` on a whole step's loss, and show that loss to nobody.

    Autograd then need not see the parameters, which spares it a visit to each of them.
    """
    token = _private.set(private)
    try:
        yield
    finally:
        _private.reset(token)


def backward_in_place(loss: torch.Tensor, scale: float | None = None) -> None:
    """`(scale * loss).backward()` that skips the links to parameters where it can. It runs on this thread."""
    gradient = None
    if scale is not None and loss.dtype == torch.float32 and loss.dim() == 0 and abs(scale) <= _LARGEST_FLOAT:
        gradient = torch.full_like(loss, scale)  # one launch, where the product and its gradient take three
    elif scale is not None:
        loss = scale * loss
    node: Any = loss.grad_fn
    delivery = getattr(node, "weights", None)
    if isinstance(delivery, Delivery) and delivery.is_private() and len(node.next_functions) == 1:  # the link's anchor
        with torch.no_grad():  # this node is the whole graph, so autograd's engine would add only time
            node.apply(torch.ones_like(loss) if gradient is None else gradient, None)
        return
    leaves, links = _leaves_and_links(loss)
    token = _skipped_links.set(links)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward(gradient, inputs=leaves if links else None)
    finally:
        _skipped_links.reset(token)


def _leaves_and_links(loss: torch.Tensor) -> tuple[list[torch.Tensor], list[Link]]:
    """The links whose gradients can be written in place, and every leaf that does not lie behind one of them."""
    leaves, links, waiting, seen = [], [], list[Any]([loss.grad_fn]), {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        function = function_of(node)
        if function is _LinkNode and (link := node.link()) is not None and link.is_unobserved():
            links.append(link)
        elif function is not None and not function.__module__.startswith("lsaccel."):
            return [], []  # it may run a backward pass of its own, as checkpointing does, which `inputs` forbids
        elif hasattr(node, "variable"):
            leaves.append(node.variable)
        else:
            waiting += [below for below, _ in node.next_functions]
    return [leaf for leaf in leaves if leaf.requires_grad], links


class Link:
    """One lasting autograd node that stands for hundreds of parameters, which take a millisecond to show one by one.

    It keeps autograd's nodes for the parameters alive. A later capture of the whole model would trip over those, so
    only a trainer that owns the loop asks for a link.
    """

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.anchor = gradients.parameters[0].new_zeros((), requires_grad=True)  # keeps a pass in the graph by itself
        self._stand_ins: list[torch.Tensor] = []

    def stand_ins(self) -> list[torch.Tensor]:
        self._stand_ins = self._stand_ins or list(_LinkNode.apply(self, *self.gradients.parameters))
        return self._stand_ins

    def is_unobserved(self) -> bool:
        gradients = self.gradients
        return gradients.reach_flat and not gradients.are_watched() and not gradients.are_borrowed()


class _LinkNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.link, ctx.gradients = weakref.ref(link), link.gradients
        ctx.set_materialize_grads(False)
        return tuple(link.gradients.stand_ins())

    @staticmethod
    def backward(ctx: Any, *copies: Any) -> tuple[Any, ...]:
        return (None,) * len(ctx.needs_input_grad) if copies[0] is None else (None, *ctx.gradients.split(copies))


class Delivery:
    """One pass's gradients. `run_block` takes it in the place of the weights.

    `used` has the ids of the parameters that get a gradient, or is None for all.
    """

    def __init__(self, gradients: Gradients, link: Link | None, used: Collection[int] | None, ends_in_loss: bool):
        self._gradients, self._link, self._used = gradients, link, used
        self._private = ends_in_loss and _private.get() and gradients.reach_flat and not gradients.are_watched()
        self._linked = link is not None and used is None and not self._private
        self._versions = versions(gradients.parameters) if self._linked else None
        self._copies: list[torch.Tensor] | None = None

    def is_private(self) -> bool:
        return self._private

    def tensors(self) -> list[torch.Tensor]:
        if self._link is None or not (self._private or self._linked):
            return self._gradients.parameters
        return [self._link.anchor, *(self._link.stand_ins() if self._linked else ())]

    def take_gradients(self, used: Collection[int] | None = None) -> list[torch.Tensor | None]:
        copies, self._copies = self._copies, None
        if copies is None:
            return [None] * len(self.tensors())
        return [None, *copies] if self._linked else self._gradients.split(copies, self._used)

    def run(
        self,
        backward: Callable[[bool], Generator[object, None, Any]],
        adds: bool | None,
        final_after: Callable[[object], int] | None = None,
        announce: Callable[[int], None] | None = None,
        cleared: bool = False,
    ) -> Any:
        """Runs `backward(adds)`, and returns its result. `adds` is given where graphs have fixed whether they add.

        After each part of the pass, `announce` hears how much of the first flat buffer is final, as `final_after` says.
        `cleared` is a trainer's promise that it has cleared the gradients.
        """
        gradients = self._gradients
        if self._versions is not None and versions(gradients.parameters) != self._versions:
            raise RuntimeError(
                "a weight needed for gradient computation has been modified by an inplace operation since the "
                "forward pass; run the backward pass before changing it"
            )
        if not gradients.are_flat and announce is None:
            # The pass writes buffers of its own, so the device can run it while the host works out where they go.
            backward = functools.partial(_already_run, finish(backward(False)))
        if not self._may_write_in_place():
            return self._run_for_autograd(backward(bool(adds)), bool(adds))
        held = not (cleared and self._private) and gradients.are_held()
        adds = held and gradients.are_flat if adds is None else adds
        if held or adds:
            gradients.gather()
        # Gradients may have arrived after graphs that overwrite them were chosen.
        earlier = [part.clone() for part in gradients.in_flat()] if held and gradients.are_flat and not adds else []
        steps, delivered = backward(adds), 0
        while True:
            try:
                part = next(steps)
            except StopIteration as finished:
                result = finished.value
                break
            if final_after is not None and announce is not None and not earlier:
                gradients.deliver(held, delivered, delivered := max(delivered, final_after(part)))
                announce(delivered)
        gradients.deliver(held, delivered)
        for part, before in zip(gradients.in_flat(), earlier, strict=False):
            part += before
        gradients.attach(self._used)
        return result

    def _may_write_in_place(self) -> bool:
        link = self._link
        if link is None or self._private:
            return self._private
        if self._linked and link in _skipped_links.get():
            return True
        return accumulates_every_leaf() and not creating_graph.get() and link.is_unobserved()

    def _run_for_autograd(self, steps: Generator[object, None, Any], adds: bool) -> Any:
        """Leaves the flat buffers as they were, even where the passes write there."""
        shared = self._gradients.in_flat() if self._gradients.are_flat else []
        earlier = [part.clone() for part in shared]
        for part in shared if adds else ():
            part.zero_()
        result = finish(steps)
        self._copies = self._gradients.copies()
        for part, before in zip(shared, earlier, strict=True):
            part.copy_(before)
        return result


def _already_run(result: Any, adds: bool) -> Generator[object, None, Any]:
    yield from ()
    return result
