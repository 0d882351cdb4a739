"""transformers' Adafactor for plain PyTorch, in a few launches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lsaccel.ops.adafactor import Options
from lsaccel.ops.adam import Settings
from lsaccel.optim.base import BaseOptimizer
from lsaccel.optim.groups import check_not_negative, host_rate
from lsaccel.optim.rules.adafactor import Adafactor
from lsaccel.optim.rules.state import Rule


class FusedAdafactor(BaseOptimizer):
    """`transformers.Adafactor`: its arguments, its arithmetic and its state, so that either loads the other's.

    As there, 16-bit parameters have fp32 moments but no master weights. `torch.optim.Adafactor` is another algorithm.
    `BaseOptimizer` describes `max_grad_norm`, loss scaling and CUDA graphs.
    """

    _RULE_KEYS = ("eps", "clip_threshold", "decay_rate", "beta1", "scale_parameter", "relative_step", "warmup_init")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("relative_step=True chooses the learning rate itself; leave out lr, or turn it off")
        if warmup_init and not relative_step:
            raise ValueError("warmup_init=True needs relative_step=True")
        defaults: dict[str, Any] = {"lr": lr, "eps": eps, "clip_threshold": clip_threshold, "decay_rate": decay_rate}
        defaults |= {"beta1": beta1, "weight_decay": weight_decay, "scale_parameter": scale_parameter}
        defaults |= {"relative_step": relative_step, "warmup_init": warmup_init}
        super().__init__(params, defaults, max_grad_norm)

    def _check_group(self, group: dict[str, Any]) -> None:
        if group["lr"] is None and not group["relative_step"]:
            raise ValueError("relative_step=False needs an lr")
        check_not_negative(group, "weight_decay", *["lr"] * (group["lr"] is not None))
        if not all(parameter.is_contiguous() for parameter in group["params"]):
            raise ValueError("FusedAdafactor needs contiguous parameters; transformers.Adafactor takes any")

    def _rule(self, group: dict[str, Any], position: int) -> tuple[Rule, int]:
        epsilon, least_scale = group["eps"]
        options = Options(epsilon, least_scale, *(group[name] for name in Options._fields[2:]))
        return Adafactor(options, has_momentum=group["beta1"] is not None), 0

    def _settings(self, group: dict[str, Any]) -> list[Settings]:
        rate = 0.0 if group["relative_step"] else host_rate(group)
        return [Settings(rate, float(group["beta1"] or 0.0), 0.0, weight_decay=float(group["weight_decay"]))]

    def _saved_step(self, step: torch.Tensor | int) -> int:
        return int(step)
