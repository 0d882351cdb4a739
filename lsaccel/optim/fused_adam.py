"""Adam and AdamW for plain PyTorch, in one pass over memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lsaccel.engine.params.storage import with_own_storage
from lsaccel.ops.adam import Settings
from lsaccel.optim.base import BaseOptimizer
from lsaccel.optim.groups import adam_settings, check_adam_group
from lsaccel.optim.rules.adam import Adam
from lsaccel.optim.rules.state import Rule
from lsaccel.optim.shards import update_shards


class FusedAdam(BaseOptimizer):
    """`torch.optim.Adam`, or `AdamW` with `decoupled_weight_decay`, in a few launches for any number of parameters.

    16-bit parameters get fp32 moments and master weights. It loads the state of torch's Adam and AdamW, and of apex's.
    `BaseOptimizer` describes `max_grad_norm`, loss scaling and CUDA graphs. With DTensor parameters, such as FSDP2's,
    each rank updates its own shards: the norm is that of all ranks, and the state is torch's, without master weights.

    `foreach`, `fused` and `capturable` choose among torch's implementations of one update. Here there is one,
    which is both fused and capturable. They are kept in the groups, for a torch optimizer that loads the state.
    """

    _RULE_KEYS = ("amsgrad",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize, "foreach": foreach, "capturable": capturable}
        defaults |= {"differentiable": differentiable, "fused": fused, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, defaults, max_grad_norm)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles lack this setting, and their parameters are views of one storage.
        if "defaults" in state and "fused" not in state["defaults"]:
            for parameter in (parameter for group in state["param_groups"] for parameter in group["params"]):
                parameter.data = with_own_storage(parameter.detach())
            state["defaults"]["fused"] = None
        if not all(group.get("bias_correction", True) for group in state["param_groups"]):
            raise ValueError("this state is of apex's Adam with bias_correction=False, which FusedAdam does not offer")
        super().__setstate__(state)

    def _check_group(self, group: dict[str, Any]) -> None:
        check_adam_group(group)
        if group["differentiable"]:
            raise ValueError("FusedAdam cannot be differentiable; torch.optim.Adam can")

    def _rule(self, group: dict[str, Any], position: int) -> tuple[Rule, int]:
        return Adam(bool(group["amsgrad"])), 0

    def _settings(self, group: dict[str, Any]) -> list[Settings]:
        return [adam_settings(group, group["decoupled_weight_decay"])]

    def _update_shards(self, divisor: torch.Tensor | None, skip: torch.Tensor | None) -> None:
        for group in self.param_groups:
            update_shards(group, self.state, divisor, skip)
