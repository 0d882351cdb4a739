"""The fused optimizer under `--amp`. It keeps the faults of fairseq's `AMPOptimizer`, to give the same updates."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq.optim import AMPOptimizer

from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer

logger = logging.getLogger("lsaccel")

_LARGEST_SCALE = torch.finfo(torch.float32).max


class HostGradScaler:
    """Follows a `GradScaler`'s rules with a scale on the host, which reads the gradient norm anyway."""

    def __init__(self, rules: torch.amp.GradScaler) -> None:
        self._rules = rules
        self.loss_scale = rules.get_scale()
        self._good_updates = 0

    def get_scale(self) -> float:
        return self.loss_scale

    def get_backoff_factor(self) -> float:
        return self._rules.get_backoff_factor()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self.loss_scale

    def update(self, overflowed: bool) -> None:
        if not self._rules.is_enabled():  # without a GPU
            return
        self._good_updates = 0 if overflowed else self._good_updates + 1
        if overflowed:
            self.loss_scale *= self._rules.get_backoff_factor()
        elif self._good_updates == self._rules.get_growth_interval():
            grown, self._good_updates = self.loss_scale * self._rules.get_growth_factor(), 0
            self.loss_scale = grown if grown <= _LARGEST_SCALE else self.loss_scale


class FusedAMPOptimizer(FusedOptimizer, AMPOptimizer):
    """fairseq's tasks turn autocast on for an instance of `AMPOptimizer`.

    As there, gradients are unscaled before clipping and again after it, and checkpoints do not hold the scale.
    After an overflow the norm is not finite and the update is skipped; the trainer then retries the batch.
    """

    _overflowed: bool | None  # None until the norm has been read

    def __init__(self, cfg: Any, modules: Sequence[torch.nn.Module]) -> None:
        super().__init__(cfg, modules)
        self.fp32_optimizer, self.stock_class_name = self._stock, "AMPOptimizer"
        self.min_loss_scale = cfg.common.min_loss_scale
        self._grad_scaler = HostGradScaler(AMPOptimizer(cfg, [], self._stock).scaler)

    @property
    def scaler(self) -> HostGradScaler:
        return self._grad_scaler

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Callable[..., Any] | None = None) -> torch.Tensor:
        if self._overflowed is None:
            self._factor /= self.scaler.get_scale()
        return super().clip_grad_norm(max_norm, aggregate_norm_fn)

    def step(self, closure: Callable[[], Any] | None = None, scale: float = 1.0, groups: Any = None) -> None:
        if closure is not None:
            closure()
        if self._overflowed is None:
            self._launch_norm()
            self._await_norm()
        if self._overflowed:
            self._update_loss_scale()
        else:
            super().step(scale=scale * self.scaler.get_scale())

    def launch_update(self, max_norm: float) -> None:
        self._factor /= self.scaler.get_scale()
        self._launch_adam(self._launch_norm(), max_norm, after_clipping=1.0 / self.scaler.get_scale())

    def _forget_factors(self) -> None:
        super()._forget_factors()
        self._overflowed = None

    def _check_overflow(self, norm: float) -> None:
        self._overflowed = not math.isfinite(norm)
        if self._overflowed and self.next_loss_scale <= self.min_loss_scale:
            raise FloatingPointError(
                f"AMP: Minimum loss scale reached ({self.min_loss_scale}): gradients overflow at every scale. "
                "Lower the learning rate, or train in fp32."
            )
        if self._overflowed:
            logger.info("AMP: overflow detected, setting scale to %s", self.next_loss_scale)

    def _update_loss_scale(self) -> None:
        self.scaler.update(bool(self._overflowed))
