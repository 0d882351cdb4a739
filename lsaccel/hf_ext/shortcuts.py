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
from lsaccel.engine.torch_private import members

_TRAINING = operator.attrgetter("training")


class _Contents:
    """A model's modules and parameters. Checking these lists takes a third of the time that a whole snapshot does."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.modules, self.parameters = list(model.modules()), list(model.parameters())
        self._tables = list(zip(*map(members, self.modules), strict=True))[:2]  # of children, and of parameters
        self._known = [tuple(map(dict, tables)) for tables in self._tables]

    def are_current(self, with_parameters: bool) -> bool:
        try:
            return self._tables[: 1 + with_parameters] == self._known[: 1 + with_parameters]
        except RuntimeError:  # a parameter was replaced, so tensors were compared
            return False


def train(model: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    idle = model.training is mode and not change_in_members("transformers", type(model), ["train"])
    if idle and set(map(_TRAINING, _contents(model, with_parameters=False).modules)) == {mode}:
        return model
    return type(model).train(model, mode)


def zero_grad(model: torch.nn.Module, set_to_none: bool = True) -> None:
    if not set_to_none:
        type(model).zero_grad(model, set_to_none)
        return
    for parameter in _contents(model, with_parameters=True).parameters:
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


def _contents(model: torch.nn.Module, with_parameters: bool) -> _Contents:
    holder = transient(model, "_lsaccel_contents")
    if holder.value is None or holder.value.modules[0] is not model or not holder.value.are_current(with_parameters):
        holder.value = _Contents(model)
    return holder.value
