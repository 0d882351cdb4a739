"""The optimizer that takes the place of fairseq's and, in 16 bits, of the wrapper around it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq import optim
from fairseq.optim import adam
from fairseq.optim.amp_optimizer import AMPOptimizer
from fairseq.optim.dynamic_loss_scaler import DynamicLossScaler

from lsaccel.engine.params.delivery import backward_in_place
from lsaccel.engine.params.flat import flatten
from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.optimizer_state import stock_name
from lsaccel.fairseq_ext.classes import patched_class
from lsaccel.fairseq_ext.trainer.muon import LSMuon
from lsaccel.fairseq_ext.trainer.sharding import Shards
from lsaccel.ops.adam import Settings
from lsaccel.optim.flat_optimizer import FlatOptimizer
from lsaccel.optim.rules.adam import Adam
from lsaccel.optim.rules.elsewhere import Elsewhere
from lsaccel.optim.rules.muon import layer_matrices
from lsaccel.optim.rules.state import Member

_CLIP_EPSILON = 1e-6  # stock adds this to the norm, except where it scales the loss
_OTHER_OPTIMIZER = "The checkpoint holds another optimizer's state. Use its --optimizer, or --reset-optimizer."


def replaced_classes(cfg: Any) -> list[type]:
    """Those of fairseq's that the fused optimizer stands in for."""
    wrappers = [optim.FP16Optimizer, DynamicLossScaler] if cfg.common.fp16 or cfg.common.bf16 else []
    return [adam.Adam, adam.FairseqAdam, *wrappers, *[AMPOptimizer] * cfg.common.amp]


class FusedOptimizer(optim.FairseqOptimizer):
    """Unscaling, clipping, the update and the 16-bit weight copy, over flat buffers.

    In 16 bits the trainer's calls only record factors until `step`. `launch_update` and `finish_update` do the work
    of `clip_grad_norm` and `step` without leaving the GPU idle while the host reads the norm.
    The ranks of `shard_group` share the state out among them.
    """

    _factor: float  # what the gradients are still to be multiplied by
    _divisor: torch.Tensor | None  # and divided by, where that is known only to the device

    def __init__(self, cfg: Any, modules: Sequence[torch.nn.Module], shard_group: Any = None) -> None:
        self._modules = [module for module in modules if any(p.requires_grad for p in module.parameters())]
        self._parameters = [p for module in self._modules for p in module.parameters() if p.requires_grad]
        self._replaced = replaced_classes(cfg)
        self._flats = list(map(flatten, self._modules))
        self._device = self._parameters[0].device
        # Stock's own objects parse the flags and hold the learning rate for the schedulers. They never step.
        self._stock = optim.build_optimizer(cfg.optimizer, self._parameters)
        optim.FairseqOptimizer.__init__(self, self._stock.cfg)
        self._optimizer = self._stock.optimizer
        self.shards = None if shard_group is None else Shards(self._parameters, shard_group)
        if self.shards is not None:  # fairseq's trainer looks for this before a save
            self._optimizer.consolidate_state_dict = functools.partial(_gather_state, weakref.proxy(self))
        self._members = self._choose_rules(modules[0])
        self._flat = FlatOptimizer(self._members)
        self._in_16_bits = bool(cfg.common.fp16 or cfg.common.bf16)
        self._scaler = optim.FP16Optimizer(cfg, [], None, None).scaler if self._in_16_bits else None
        self.stock_class_name = "FP16Optimizer" if self._in_16_bits else stock_name(self._stock)

        on_gpu = self._device.type == "cuda"
        self._host_norm = torch.zeros(1, dtype=torch.float64, device="cpu", pin_memory=on_gpu)
        self._norm_arrived = torch.cuda.Event() if on_gpu else None
        self._norm_array = self._host_norm.numpy()
        self._forget_factors()

    @property
    def scaler(self) -> Any:
        """What scales the loss, or None."""
        return self._scaler

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return self._stock.optimizer_config

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._forget_factors()

    def backward(self, loss: torch.Tensor) -> None:
        backward_in_place(loss, None if self.scaler is None else self.scaler.loss_scale)

    def multiply_grads(self, c: float | torch.Tensor) -> None:
        self.defer_factor(c)
        self._apply_factors()

    def defer_factor(self, c: float | torch.Tensor) -> None:
        """`multiply_grads`, for a caller that shows the gradients to nobody before the update."""
        if isinstance(c, torch.Tensor) and c.is_cuda:  # reading it would wait for the backward pass
            divisor = c.detach().float().reciprocal().reshape(1)
            self._divisor = divisor if self._divisor is None else self._divisor * divisor
        else:
            self._factor *= float(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Callable[..., Any] | None = None) -> torch.Tensor:
        """Returns the norm before clipping, on the CPU, and raises on an overflow as stock does."""
        if aggregate_norm_fn is not None:
            raise UserError("The fused optimizer cannot combine gradient norms across shards.")
        self._launch_norm()
        norm = self._await_norm()
        if max_norm > 0 and float(norm) + self._clip_epsilon() > max_norm:
            self._factor *= max_norm / (float(norm) + self._clip_epsilon())
        self._apply_factors()
        return norm

    def step(self, closure: Callable[[], Any] | None = None, scale: float = 1.0, groups: Any = None) -> None:
        if closure is not None:
            closure()
        self._factor /= scale
        self._gather()
        self._launch_adam(None, 0.0)
        self._update_loss_scale()

    def launch_update(self, max_norm: float) -> None:
        """Queues the norm and the update. The device changes nothing if the norm is not finite."""
        self._launch_adam(self._launch_norm(), max_norm)

    def finish_update(self) -> torch.Tensor:
        """Waits for the norm of `launch_update`, but not for the update; returns and raises like `clip_grad_norm`."""
        norm = self._await_norm()
        self._update_loss_scale()
        return norm

    def master_weights(self) -> list[torch.Tensor | None]:
        """Views of the fp32 weights behind 16-bit parameters. None stands for one that this rank does not have."""
        entries = (self.shards and self.shards.gathered) or self._flat.entries
        return [entries[parameter].get("master") for parameter in self._parameters]

    def broadcast_global_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return state_dict if self.shards is None else self.shards.broadcast(state_dict)

    def state_dict(self) -> dict[str, Any]:
        """What stock's Adam saves when its parameters are not flattened. Muon's matrices have a `momentum_buffer`."""
        state = self._optimizer.state_dict()
        entries, steps = self.shards.whole_state() if self.shards else self._flat.entries, self._flat.step_counts()
        for position, parameter in enumerate(self._parameters):
            entry = entries[parameter]
            if step := steps[parameter]:
                state["state"][position] = {key: entry[key] for key in entry if key != "master"} | {"step": step}
        if self._scaler is not None:
            state["loss_scale"] = self._scaler.loss_scale
        return state

    def load_state_dict(self, state_dict: dict[str, Any], optimizer_overrides: dict[str, Any] | None = None) -> None:
        if "param_groups" not in state_dict:
            raise UserError(_OTHER_OPTIMIZER)
        (saved,), (group,) = state_dict["param_groups"], self.param_groups
        group.update({key: saved[key] for key in group if key in saved and key != "params"})
        group.update(optimizer_overrides or {})
        if group.get("amsgrad"):
            raise UserError("The fused optimizer does not run amsgrad. Add --use-old-adam to keep stock's optimizer.")
        for key, parameter in zip(saved["params"], self._parameters, strict=True):
            entry = state_dict["state"].get(key, {})
            if entry and self._flat.entries[parameter].keys() - {"step", "master", *entry}:
                raise UserError(_OTHER_OPTIMIZER)
            entry = {"step": saved.get("step", 0), **entry}  # apex counts in the group
            for moment in ("exp_avg", "exp_avg_sq"):
                if f"{moment}_scale" in entry:  # saved under --fp16-adam-stats
                    entry[moment] = entry[moment].float() * entry[f"{moment}_scale"]
            self._flat.restore(parameter, entry)
        if self._scaler is not None:
            self._scaler.loss_scale = state_dict.get("loss_scale", self._scaler.loss_scale)
        self._forget_factors()

    def _choose_rules(self, model: torch.nn.Module) -> list[Member]:
        """Muon's matrices read the second row of the settings, which has its momentum."""
        matrices = layer_matrices(model) if isinstance(self._stock, LSMuon) else {}
        return [
            Member(parameter, self._stock.rule(matrices[parameter]), 1)
            if parameter in matrices
            else Member(parameter, Adam() if self.shards is None or parameter in self.shards.own else Elsewhere())
            for parameter in self._parameters
        ]

    def _apply_factors(self) -> None:
        """In fp32 stock multiplies at once, and a task's own step may read or change the result."""
        if not self._in_16_bits and (self._factor != 1.0 or self._divisor is not None):
            super().multiply_grads(self._factor if self._divisor is None else self._factor / self._divisor[0])
            self._factor, self._divisor = 1.0, None

    def _forget_factors(self) -> None:
        self._factor = 1.0 if self._scaler is None else 1.0 / float(self._scaler.loss_scale)
        self._divisor = None

    def _clip_epsilon(self) -> float:
        return _CLIP_EPSILON if self._scaler is None else 0.0

    def _gather(self) -> None:
        flats = list(map(flatten, self._modules))
        if flats != self._flats:  # someone has moved the parameters
            moved = FlatOptimizer(self._members)
            for parameter, entry in self._flat.entries.items():
                moved.restore(parameter, entry)
            self._flats, self._flat = flats, moved
        # In fp32 stock leaves a parameter without a gradient alone; in 16 bits it steps it with zeros.
        self._flat.gather_gradients(skip_missing=not self._in_16_bits, replace_grad=True)

    def _launch_norm(self) -> torch.Tensor:
        self._gather()
        norm = self._flat.gradient_norm()
        self._host_norm.copy_(norm if self._divisor is None else norm / self._divisor, non_blocking=True)
        if self._norm_arrived is not None:
            self._norm_arrived.record()
        return norm

    def _await_norm(self) -> torch.Tensor:
        if self._norm_arrived is not None:
            self._norm_arrived.synchronize()
        norm = torch.scalar_tensor(abs(self._norm_array.item() * self._factor), dtype=torch.float64).float()
        self._check_overflow(float(norm))
        return norm

    def _check_overflow(self, norm: float) -> None:
        if self._scaler is not None:
            self._scaler.check_overflow(norm)

    def _update_loss_scale(self) -> None:
        if self._scaler is not None:
            self._scaler.update()

    def _launch_adam(self, norm: torch.Tensor | None, max_norm: float) -> None:
        if reason := patched_class(*self._replaced):  # the state is in flat buffers by now, which stock cannot step
            raise UserError(f"{reason} after the optimizer was fused. Make that change before training starts.")
        (group,) = self._optimizer.param_groups
        row = Settings(
            float(group["lr"]),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            epsilon=group["eps"],
            weight_decay=group["weight_decay"],
            gradient_scale=self._factor,
            max_norm=max_norm,
            clip_epsilon=self._clip_epsilon(),
        )
        self._flat.send_settings([row, row._replace(beta1=group["momentum"])] if "momentum" in group else [row])
        update = functools.partial(self._flat.update, norm=norm, loss_scale=self._divisor)
        update() if self.shards is None else self.shards.step(update)


def _gather_state(optimizer: Any) -> None:
    """Takes a weak proxy, since a cycle would keep a discarded optimizer's GPU memory."""
    optimizer.shards.gather(optimizer._flat.entries)
