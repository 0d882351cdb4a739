"""The trainer's AdamW, which clips the gradients in the same pass that applies them."""

from __future__ import annotations

from collections.abc import Callable

import torch

from lsaccel.optim import FusedAdam


class TrainerAdamW(FusedAdam):
    _norm: torch.Tensor | None = None

    @classmethod
    def replacing(cls, stock: torch.optim.AdamW) -> TrainerAdamW:
        """With the groups and settings of an optimizer that has not yet made a step."""
        # The groups hold every setting. The defaults are for those that are added later.
        optimizer = cls(stock.param_groups, decoupled_weight_decay=True)
        optimizer.defaults.update(stock.defaults)
        # After an fp16 overflow, Accelerate holds the schedule back only if the scaler had to skip `step` itself.
        optimizer._step_supports_amp_scaling = bool(stock.defaults["fused"])
        return optimizer

    def clip_next_step(self, max_norm: float, device: torch.device) -> torch.Tensor:
        """Returns a tensor that the step will fill with the gradients' norm before clipping."""
        self._max_grad_norm, self._norm = max_norm, torch.full((), torch.inf, device=device)
        return self._norm

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = super().step(closure)
        if self._norm is not None and self.grad_norm is not None:
            self._norm.copy_(self.grad_norm)
        return loss
