"""Quicker forms of what a trainer calls at every step.

PyTorch's `train` and `zero_grad` walk through every module in Python, which takes about as long as a small model's
whole update does on a GPU.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator

import accelerate.optimizer
import torch

from lsaccel.engine.checks.provenance import change_in_members
from lsaccel.engine.checks.snapshot import transient
from lsaccel.engine.torch_private import members, tensors_in

_TRAINING = operator.attrgetter("training")


class _Contents:
    """A model's modules, which are checked in a fraction of the time that a whole snapshot takes.

    It has their tables of parameters, but no parameter: FSDP moves each to the card, and counts on its being freed.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.modules = list(model.modules())
        self._children, self.parameter_tables, _ = zip(*map(members, self.modules), strict=True)
        self._known_children = tuple(map(dict, self._children))

    def are_current(self) -> bool:
        return self._children == self._known_children


def train(model: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    idle = model.training is mode and not change_in_members("transformers", type(model), ["train"])
    if idle and set(map(_TRAINING, _contents(model).modules)) == {mode}:
        return model
    return type(model).train(model, mode)


def zero_grad(model: torch.nn.Module, set_to_none: bool = True) -> None:
    if not set_to_none:
        type(model).zero_grad(model, set_to_none)
        return
    for parameter in tensors_in(_contents(model).parameter_tables):
        parameter.grad = None


@contextlib.contextmanager
def without_searching_for_lomo() -> Iterator[None]:
    """Twice in each update, Accelerate would search all of `sys.path` for that optimizer's package."""
    search = accelerate.optimizer.is_lomo_available
    accelerate.optimizer.is_lomo_available = functools.cache(search)
    try:
        yield
    finally:
        accelerate.optimizer.is_lomo_available = search


def _contents(model: torch.nn.Module) -> _Contents:
    holder = transient(model, "_lsaccel_contents")
    if holder.value is None or holder.value.modules[0] is not model or not holder.value.are_current():
        holder.value = _Contents(model)
    return holder.value
