"""The fused forms of the optimizers that transformers' trainer uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers.optimization import Adafactor

from lsaccel.optim import FusedAdafactor, FusedAdam


def fuse_optimizer(optimizer: torch.optim.Optimizer, created: bool) -> torch.optim.Optimizer:
    """The optimizer to train with. `created` says that the trainer has just made it, so that nobody else holds it."""
    if created and type(optimizer) is torch.optim.AdamW:
        return TrainerAdamW.replacing(optimizer)
    if type(optimizer) is Adafactor and TrainerAdafactor.can_take_over(optimizer):
        TrainerAdafactor.take_over(optimizer)
    return optimizer


class TrainerAdamW(FusedAdam):
    @classmethod
    def replacing(cls, stock: torch.optim.AdamW) -> TrainerAdamW:
        """With the groups and settings of an optimizer that has not yet made a step."""
        # The groups hold every setting. The defaults are for those that are added later.
        optimizer = cls(stock.param_groups, decoupled_weight_decay=True)
        optimizer.defaults.update(stock.defaults)
        # After an fp16 overflow, Accelerate holds the schedule back only if the scaler had to skip `step` itself.
        optimizer._step_supports_amp_scaling = bool(stock.defaults["fused"])
        return optimizer


class TrainerAdafactor(FusedAdafactor, Adafactor):  # type: ignore[misc]
    """What transformers' Adafactor becomes. It changes in place, since the user and a scheduler may hold it."""

    # After an fp16 overflow, Accelerate holds the schedule back only if the scaler had to skip `step` itself.
    _step_supports_amp_scaling = False

    @staticmethod
    def can_take_over(stock: Adafactor) -> bool:
        own_step = "step" in vars(stock) and not hasattr(stock.step, "_wrapped_by_lr_sched")
        parameters = (parameter for group in stock.param_groups for parameter in group["params"])
        return not own_step and all(
            type(p) is torch.nn.Parameter and p.is_contiguous() for p in parameters if p.requires_grad
        )

    @classmethod
    def take_over(cls, stock: Adafactor) -> None:
        state = stock.__getstate__() | {"_max_grad_norm": None, "_constructed": True}
        vars(stock).pop("step", None)  # a scheduler's wrapper around stock's step
        stock.__class__ = cls
        stock.__setstate__(state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._opt_called = True  # as a scheduler's wrapper would, which otherwise warns of the order of the two steps
        return super().step(closure)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
