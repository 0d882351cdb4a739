"""`train` and `zero_grad` for a converted model.

Trainers call both at every step. PyTorch's own walk through every module in Python, which takes about as long as a
small model's whole update does on a GPU.
"""

from __future__ import annotations

import operator

import torch

from lsaccel.engine.checks.snapshot import snapshot

_TRAINING = operator.attrgetter("training")


def train(model: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    if model.training is mode and set(map(_TRAINING, snapshot(model).cached(_modules))) == {mode}:
        return model
    return type(model).train(model, mode)


def zero_grad(model: torch.nn.Module, set_to_none: bool = True) -> None:
    if not set_to_none:
        type(model).zero_grad(model, set_to_none)
        return
    for parameter in snapshot(model).cached(_parameters):
        parameter.grad = None


def _modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    return list(model.modules())


def _parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return list(model.parameters())
