"""`--amp`: the fused optimizer for it, and the corrections that fairseq's own `AMPOptimizer` needs."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq.optim import AMPOptimizer
from fairseq.trainer import Trainer

from lsaccel.fairseq_ext.checkpoint.format import State
from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer
from lsaccel_startup.fairseq_repairs.patching import replaced

logger = logging.getLogger("lsaccel")

_LARGEST_SCALE = torch.finfo(torch.float32).max
_RECORD = "lsaccel_amp"  # in a checkpoint's `extra_state`
_SAVED = ("scale", "_growth_tracker")  # of a `GradScaler`'s state. The rest follows the flags


def wrap_init(stock_init: Callable[..., None]) -> Callable[..., None]:
    def __init__(optimizer: AMPOptimizer, cfg: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(optimizer, cfg, *args, **kwargs)
        _amend(optimizer.scaler, {"scale": float(cfg.common.amp_init_scale)})
        if cfg.common.amp_scale_window is not None:
            optimizer.scaler.set_growth_interval(cfg.common.amp_scale_window)

    return __init__


def wrap_clip_grad_norm(stock_clip: Callable[..., Any]) -> Callable[..., Any]:
    def clip_grad_norm(optimizer: AMPOptimizer, *args: Any, **kwargs: Any) -> Any:
        # The scaler remembers what it has unscaled by the optimizer's identity, so both calls must name the same one.
        unscale = optimizer.scaler.unscale_
        with replaced(optimizer.scaler, "unscale_", lambda _: unscale(optimizer.fp32_optimizer)):
            return stock_clip(optimizer, *args, **kwargs)

    return clip_grad_norm


def wrap_state_dict(stock_state_dict: Callable[[Trainer], State]) -> Callable[[Trainer], State]:
    def state_dict(trainer: Trainer) -> State:
        checkpoint = stock_state_dict(trainer)
        if isinstance(trainer.optimizer, AMPOptimizer):
            state = trainer.optimizer.scaler.state_dict()
            checkpoint["extra_state"][_RECORD] = {key: state[key] for key in _SAVED if key in state}
        return checkpoint

    return state_dict


def wrap_load_checkpoint(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    def load_checkpoint(
        trainer: Trainer, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        extra_state = stock_load(trainer, filename, reset_optimizer, *args, **kwargs)
        if extra_state and not reset_optimizer and isinstance(trainer.optimizer, AMPOptimizer):
            _amend(trainer.optimizer.scaler, extra_state.get(_RECORD, {}))
        return extra_state

    return load_checkpoint


def _amend(scaler: Any, changes: State) -> None:
    scaler.load_state_dict(scaler.state_dict() | changes)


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

    def state_dict(self) -> State:
        return dict(zip(_SAVED, (self.loss_scale, self._good_updates), strict=True)) if self._rules.is_enabled() else {}

    def load_state_dict(self, state: State) -> None:
        if self._rules.is_enabled():
            self.loss_scale, self._good_updates = (state[key] for key in _SAVED)

    def update(self, overflowed: bool) -> None:
        if not self._rules.is_enabled():  # without a GPU
            return
        self._good_updates = 0 if overflowed else self._good_updates + 1
        if overflowed:
            self.loss_scale *= self._rules.get_backoff_factor()
        elif self._good_updates >= self._rules.get_growth_interval():
            grown, self._good_updates = self.loss_scale * self._rules.get_growth_factor(), 0
            self.loss_scale = grown if grown <= _LARGEST_SCALE else self.loss_scale


class FusedAMPOptimizer(FusedOptimizer, AMPOptimizer):
    """fairseq's tasks turn autocast on for an instance of `AMPOptimizer`.

    After an overflow the norm is not finite and the update is skipped; the trainer then retries the batch.
    """

    _overflowed: bool | None  # None until the norm has been read

    def __init__(self, cfg: Any, modules: Sequence[torch.nn.Module], shard_group: Any = None) -> None:
        super().__init__(cfg, modules, shard_group)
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
            self.clip_grad_norm(0.0)
        if self._overflowed:
            self._update_loss_scale()
        else:
            super().step(scale=scale)

    def launch_update(self, max_norm: float) -> None:
        self._factor /= self.scaler.get_scale()
        super().launch_update(max_norm)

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
