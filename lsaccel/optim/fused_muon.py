"""Muon for the layers' matrices and AdamW for the rest, for plain PyTorch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lsaccel.errors import UserError
from lsaccel.ops.adam import Settings
from lsaccel.optim.base import BaseOptimizer
from lsaccel.optim.groups import adam_settings, check_adam_group
from lsaccel.optim.rules.adam import Adam
from lsaccel.optim.rules.muon import ITERATIONS, Muon, layer_matrices
from lsaccel.optim.rules.newton_schulz import Quintic, fitted_quintics
from lsaccel.optim.rules.state import Rule


class FusedMuon(BaseOptimizer):
    """Muon for a model's layer matrices, and AdamW for its embeddings, output projection and vectors.

    `params` is the model. Tensors alone do not tell an embedding from a layer's matrix, so parameters or groups
    of them need `model` too, or else an entry `"muon": True` or `False` in each group.

    Steps are scaled as by `torch.optim.Muon`'s `match_rms_adamw`, so one `lr` and one `weight_decay` serve both rules.
    `betas` and `eps` are AdamW's. Each of the `ns_steps` iterations has coefficients of its own, unless
    `ns_coefficients` gives three for them all. `BaseOptimizer` describes `max_grad_norm`, loss scaling and CUDA graphs.
    """

    _RULE_KEYS = ("nesterov", "ns_steps", "ns_coefficients", "matrices")
    _matrices: dict[torch.Tensor, int] | None = None

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        model: torch.nn.Module | None = None,
        ns_steps: int = ITERATIONS,
        ns_coefficients: Quintic | None = None,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        maximize: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        if isinstance(params, torch.nn.Module):
            model, params = params if model is None else model, params.parameters()
        self._matrices = None if model is None else layer_matrices(model)
        if self._matrices == {}:
            raise UserError(
                "This model has no linear layer for Muon but its output projection. Use FusedAdam, or pass groups "
                'of parameters that say "muon": True or False.'
            )
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_steps": ns_steps, "ns_coefficients": ns_coefficients}
        super().__init__(params, defaults | {"betas": betas, "eps": eps, "maximize": maximize}, max_grad_norm)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_matrices": self._matrices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not all("momentum" in group and "ns_steps" in group for group in state["param_groups"]):
            raise UserError("This state is not Muon's. Load it into the optimizer that saved it, or start afresh.")
        super().__setstate__(state)

    def _check_group(self, group: dict[str, Any]) -> None:
        check_adam_group(group)
        if not 0 <= group["momentum"] < 1:
            raise ValueError(f"momentum must be from 0 up to, but not including, 1; it is {group['momentum']}")
        if not isinstance(group["ns_steps"], int) or group["ns_steps"] < 1:
            raise ValueError(f"ns_steps must be a whole number of at least 1, but is {group['ns_steps']}")
        if group["ns_coefficients"] is not None and len(group["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, but is {group['ns_coefficients']}")
        chosen, known = group.get("muon"), self._matrices or {}
        if chosen is None and self._matrices is None:
            raise UserError(
                "FusedMuon cannot tell embeddings from layer matrices by their tensors alone. "
                "Pass the model itself, as in FusedMuon(model), or add model=model."
            )
        if chosen and any(parameter.dim() != 2 or not parameter.numel() for parameter in group["params"]):
            raise ValueError('a group with "muon": True must hold only matrices')
        # How many matrices each parameter holds, or 0 for Adam. As a part of the group, it is saved with the state.
        group["matrices"] = [known.get(p, int(bool(chosen))) if chosen in (None, True) else 0 for p in group["params"]]

    def _rule(self, group: dict[str, Any], position: int) -> tuple[Rule, int]:
        parts, steps, given = group["matrices"][position], group["ns_steps"], group["ns_coefficients"]
        if not parts:
            return Adam(), 0
        quintics = fitted_quintics(steps) if given is None else (tuple(given),) * steps
        return Muon(quintics, bool(group["nesterov"]), parts), 1

    def _settings(self, group: dict[str, Any]) -> list[Settings]:
        adam = adam_settings(group, decoupled=True)
        return [adam, adam._replace(beta1=float(group["momentum"]))]
