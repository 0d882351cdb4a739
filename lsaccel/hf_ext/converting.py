"""Gives a model methods that run on the engine. Its class, modules and parameters stay as they are.

`convert` does so for good. A trainer only lends them, and leaves behind a plain model with a fast `generate`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from lsaccel.engine.params.layout import Group, parameter_groups
from lsaccel.hf_ext.families import family_of
from lsaccel.hf_ext.generation import generate
from lsaccel.hf_ext.lending import lend, lent, take_all_back
from lsaccel.hf_ext.methods import has_stock_method, is_replaced, method_for
from lsaccel.hf_ext.obstacles import model_obstacle, obstacle_log, projection_obstacle, stack_obstacles
from lsaccel.hf_ext.runner import runner_for
from lsaccel.hf_ext.shortcuts import train, zero_grad
from lsaccel.hf_ext.stacks import lent_stacks, stack_forward
from lsaccel.hf_ext.whole_model import LOSS_ONLY, model_forward
from lsaccel.hf_ext.wrapping import base_of

Module = TypeVar("Module", bound=torch.nn.Module)

_LASTING: dict[str, Callable[..., object]] = {"generate": generate}
_FOR_TRAINING: dict[str, Callable[..., object]] = {"train": train, "zero_grad": zero_grad}


def convert(model: Module, *, loss_only: bool = False) -> Module:
    """Makes a transformers model's `forward` and `generate` run on lsaccel's engine, in place, and returns it.

    With `loss_only`, a call with labels in training mode returns no logits, and so skips all padding.
    A model that the engine cannot run is left as it is, with a warning that says why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"convert takes a transformers model, not a {type(model).__name__}")
    if (base := base_of(model)) is not model:
        convert(base, loss_only=loss_only)
        return model
    if not is_converted(model):
        if (reason := model_obstacle(model)) is not None:
            obstacle_log().warn("this model", reason)
            return model
        runner_for(model).warn_of_stock_stacks()
        take_all_back(model)
        for module, name, method in _methods(model, {**_LASTING, **_FOR_TRAINING, "forward": model_forward}):
            setattr(module, name, method)
        for stack in runner_for(model).family.stacks(model):
            stack.forward = method_for(stack, "forward", stack_forward, model)
        vars(model)["parameter_groups"] = functools.partial(_parameter_groups, model)
    if loss_only and not is_replaced(model, "forward"):
        reason = "the model's forward method is not stock's; call convert before Accelerate's prepare"
        obstacle_log().warn("the loss", reason)
    vars(model)[LOSS_ONLY] = loss_only
    return model


def lend_search(model: torch.nn.Module) -> None:
    """For as long as the model lives, `generate` is the engine's, and `flatten` knows the order of the gradients."""
    if "parameter_groups" not in vars(model):
        lend(model, "parameter_groups", functools.partial(_parameter_groups, model))
        for loan in _methods(model, _LASTING):
            lend(*loan)


@contextlib.contextmanager
def lent_forward(outer: torch.nn.Module, wrap: Callable[[Any], object]) -> Iterator[None]:
    """Converts the rest of a model that Accelerate has prepared. `wrap` does to `forward` what Accelerate has done."""
    with contextlib.ExitStack() as loans:
        if (model := base_of(outer)) is not outer and "zero_grad" not in vars(outer):
            loans.enter_context(lent(outer, "zero_grad", functools.partial(zero_grad, model)))
        if not is_converted(model):
            family = runner_for(model).family
            loans.enter_context(lent_stacks(model))
            for loan in _methods(model, _FOR_TRAINING):
                loans.enter_context(lent(*loan))
            if has_stock_method(model, "forward", family.model_class):
                forward = method_for(model, "forward", model_forward)
                loans.enter_context(lent(model, "forward", wrap(forward) if model is outer else forward))
        yield


def _methods(
    model: torch.nn.Module, functions: Mapping[str, Callable[..., object]]
) -> list[tuple[torch.nn.Module, str, object]]:
    """A method of the user's own stays, and reaches the engine through the stacks."""
    stock = runner_for(model).family.model_class
    return [
        (model, name, method_for(model, name, function))
        for name, function in functions.items()
        if name not in vars(model) and getattr(type(model), name) is getattr(stock, name)
    ]


def is_converted(model: torch.nn.Module) -> bool:
    family = family_of(model)
    return family is not None and all(is_replaced(stack, "forward") for stack in family.stacks(model))


def _parameter_groups(model: torch.nn.Module) -> list[Group]:
    """The order of the flat buffers, for `flatten`."""
    if model_obstacle(model) or projection_obstacle(model):
        return []
    runner = runner_for(model)
    return [] if stack_obstacles(runner.model, runner.family) else parameter_groups(runner.describe)
