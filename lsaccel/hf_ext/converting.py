"""`convert`: gives a model methods that run on the engine. Its class, modules and parameters stay as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from lsaccel.engine.params.layout import Group, parameter_groups
from lsaccel.hf_ext.families import family_of
from lsaccel.hf_ext.generation import generate
from lsaccel.hf_ext.methods import is_replaced, replace_method
from lsaccel.hf_ext.obstacles import model_obstacle, projection_obstacle, warn_of_stock
from lsaccel.hf_ext.runner import runner_for
from lsaccel.hf_ext.shortcuts import train, zero_grad
from lsaccel.hf_ext.stacks import stack_forward
from lsaccel.hf_ext.whole_model import LOSS_ONLY, model_forward

Module = TypeVar("Module", bound=torch.nn.Module)

_METHODS: dict[str, Callable[..., object]] = {
    "forward": model_forward,
    "generate": generate,
    "train": train,
    "zero_grad": zero_grad,
}


def convert(model: Module, *, loss_only: bool = False) -> Module:
    """Makes a transformers model's `forward` and `generate` run on lsaccel's engine, in place, and returns it.

    With `loss_only`, a call with labels in training mode returns no logits, and so skips all padding.
    A model that the engine cannot run is left as it is, with a warning that says why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"convert takes a transformers model, not a {type(model).__name__}")
    if not is_converted(model):
        if (reason := model_obstacle(model)) is not None:
            warn_of_stock("this model", reason)
            return model
        family = runner_for(model).family
        for stack in family.stacks(model):
            replace_method(stack, "forward", stack_forward, model)
        # A method of the user's own stays, and reaches the engine through the stacks.
        for name, function in _METHODS.items():
            if name not in vars(model) and getattr(type(model), name) is getattr(family.model_class, name):
                replace_method(model, name, function)
        vars(model)["parameter_groups"] = functools.partial(_parameter_groups, model)
    if loss_only and not is_replaced(model, "forward"):
        warn_of_stock("the loss", "the model's forward method is not stock's; call convert before Accelerate's prepare")
    vars(model)[LOSS_ONLY] = loss_only
    return model


def is_converted(model: torch.nn.Module) -> bool:
    family = family_of(model)
    return family is not None and all(is_replaced(stack, "forward") for stack in family.stacks(model))


def _parameter_groups(model: torch.nn.Module) -> list[Group]:
    """The order of the flat buffers, for `flatten`."""
    return [] if model_obstacle(model) or projection_obstacle(model) else parameter_groups(runner_for(model).describe)
