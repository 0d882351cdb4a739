"""The fused forms of the optimizers that transformers' trainer uses."""

from __future__ import annotations

import torch

from lsaccel.optim import FusedAdam


def fuse_optimizer(optimizer: torch.optim.Optimizer, created: bool) -> torch.optim.Optimizer:
    """The optimizer to train with. `created` says that the trainer has just made it, so that nobody else holds it."""
    if created and type(optimizer) is torch.optim.AdamW:
        return TrainerAdamW.replacing(optimizer)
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
