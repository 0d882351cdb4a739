"""The optimizer that takes the place of fairseq's Adam and, in 16 bits, of the wrapper around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq import optim

from lsaccel.engine.flat import FlatParameters, flatten
from lsaccel.errors import UserError
from lsaccel.ops.adam import Settings
from lsaccel.optim.state import LEFT_OUT, AdamState

_CLIP_EPSILON = 1e-6  # stock adds this to the norm, except where it scales the loss


class _Owner:
    """The optimized parameters of one module, model or criterion, in its flat buffers."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.flat: FlatParameters = flatten(module)
        self.state = AdamState(self.flat.values, self.parameters)
        self._everyone = [0] * len(self.parameters)

    def gather(self, skip_missing: bool) -> None:
        flat = flatten(self.module)
        if flat is not self.flat:  # someone has moved the parameters
            moved = AdamState(flat.values, self.parameters)
            for slot in range(len(self.parameters)):
                moved.restore(slot, self.state.entry(slot))
            self.flat, self.state = flat, moved
        missing = flat.gather_gradients()
        if missing and skip_missing:
            self.state.assign_groups([LEFT_OUT if p.grad is None else 0 for p in self.parameters])
        else:
            self.state.assign_groups(self._everyone)


class FusedOptimizer(optim.FairseqOptimizer):
    """Unscaling, clipping, Adam and the 16-bit weight copy in one pass over flat buffers.

    The trainer's calls only record factors until `step`. `launch_update` and `finish_update` do the work
    of `clip_grad_norm` and `step` without leaving the GPU idle while the host reads the norm.
    """

    _factor: float  # what the gradients are still to be multiplied by
    _divisor: torch.Tensor | None  # and divided by, where that is known only to the device

    def __init__(self, cfg: Any, modules: Sequence[torch.nn.Module]) -> None:
        self._owners = [_Owner(module) for module in modules if any(p.requires_grad for p in module.parameters())]
        self._parameters = [parameter for owner in self._owners for parameter in owner.parameters]
        self._device = self._parameters[0].device
        # Stock's own objects parse the flags and hold the learning rate for the schedulers. They never step.
        self._stock = optim.build_optimizer(cfg.optimizer, self._parameters)
        super().__init__(self._stock.cfg)
        self._optimizer = self._stock.optimizer
        self._in_16_bits = bool(cfg.common.fp16 or cfg.common.bf16)
        self.scaler = optim.FP16Optimizer(cfg, [], None, None).scaler if self._in_16_bits else None
        self.stock_class_name = "FP16Optimizer" if self._in_16_bits else "FairseqAdam"

        on_gpu = self._device.type == "cuda"
        self._host_norm = torch.zeros(1, dtype=torch.float64, device="cpu", pin_memory=on_gpu)
        self._norm_arrived = torch.cuda.Event() if on_gpu else None
        self._host_settings = torch.zeros(
            1, len(Settings._fields), dtype=torch.float64, device="cpu", pin_memory=on_gpu
        )
        self._settings_sent = torch.cuda.Event() if on_gpu else None
        self._settings = self._host_settings.to(self._device)
        self._norm_array, self._settings_array = self._host_norm.numpy(), self._host_settings.numpy()
        self._forget_factors()

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return self._stock.optimizer_config

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._forget_factors()

    def backward(self, loss: torch.Tensor) -> None:
        if not self._in_16_bits and (self._factor != 1.0 or self._divisor is not None):
            # In fp32 stock multiplies at once, so an earlier factor must not reach this loss's gradients.
            super().multiply_grads(self._factor if self._divisor is None else self._factor / self._divisor[0])
            self._forget_factors()
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()

    def multiply_grads(self, c: float | torch.Tensor) -> None:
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
        return norm

    def step(self, closure: Callable[[], Any] | None = None, scale: float = 1.0, groups: Any = None) -> None:
        if closure is not None:
            closure()
        self._factor /= scale
        self._gather()
        self._launch_adam(None, 0.0)
        if self.scaler is not None:
            self.scaler.update()

    def launch_update(self, max_norm: float) -> None:
        """Queues the norm and Adam. The device changes nothing if the norm is not finite."""
        self._launch_adam(self._launch_norm(), max_norm)

    def finish_update(self) -> torch.Tensor:
        """Waits for the norm of `launch_update`, but not for Adam; returns and raises like `clip_grad_norm`."""
        norm = self._await_norm()
        if self.scaler is not None:
            self.scaler.update()
        return norm

    def master_weights(self) -> list[torch.Tensor]:
        """Views of the fp32 weights behind 16-bit parameters; none in fp32."""
        entries = (state.entry(slot) for state, slot in self._slots())
        return [entry["master"] for entry in entries if "master" in entry]

    def state_dict(self) -> dict[str, Any]:
        """What stock's Adam saves when its parameters are not flattened."""
        state = self._optimizer.state_dict()
        for position, (owner, slot) in enumerate(self._slots()):
            entry = owner.entry(slot)
            if step := int(entry["step"]):
                state["state"][position] = {"step": step, **{key: entry[key] for key in ("exp_avg", "exp_avg_sq")}}
        if self.scaler is not None:
            state["loss_scale"] = self.scaler.loss_scale
        return state

    def load_state_dict(self, state_dict: dict[str, Any], optimizer_overrides: dict[str, Any] | None = None) -> None:
        if "param_groups" not in state_dict or not all(
            "exp_avg" in entry and "exp_avg_sq" in entry for entry in state_dict["state"].values()
        ):
            raise UserError("The checkpoint's optimizer is not Adam. Use its --optimizer, or --reset-optimizer.")
        (saved,), (group,) = state_dict["param_groups"], self.param_groups
        group.update({key: saved[key] for key in group if key in saved and key != "params"})
        group.update(optimizer_overrides or {})
        if group.get("amsgrad"):
            raise UserError("The fused optimizer does not run amsgrad. Add --use-old-adam to keep stock's optimizer.")
        for key, (state, slot) in zip(saved["params"], self._slots(), strict=True):
            entry = {"step": saved.get("step", 0), **state_dict["state"].get(key, {})}  # apex counts in the group
            for moment in ("exp_avg", "exp_avg_sq"):
                if f"{moment}_scale" in entry:  # saved under --fp16-adam-stats
                    entry[moment] = entry[moment].float() * entry[f"{moment}_scale"]
            state.restore(slot, entry)
        if self.scaler is not None:
            self.scaler.loss_scale = state_dict.get("loss_scale", self.scaler.loss_scale)
        self._forget_factors()

    def _slots(self) -> list[tuple[AdamState, int]]:
        return [(owner.state, slot) for owner in self._owners for slot in range(len(owner.parameters))]

    def _forget_factors(self) -> None:
        self._factor = 1.0 if self.scaler is None else 1.0 / float(self.scaler.loss_scale)
        self._divisor = None

    def _clip_epsilon(self) -> float:
        return _CLIP_EPSILON if self.scaler is None else 0.0

    def _gather(self) -> None:
        # In fp32 stock leaves a parameter without a gradient alone; in 16 bits it steps it with zeros.
        for owner in self._owners:
            owner.gather(skip_missing=not self._in_16_bits)

    def _launch_norm(self) -> torch.Tensor:
        self._gather()
        sums = [owner.state.square_sums(owner.flat.gradients) for owner in self._owners]
        norm = self._owners[0].state.total_norm(sums)
        self._host_norm.copy_(norm if self._divisor is None else norm / self._divisor, non_blocking=True)
        if self._norm_arrived is not None:
            self._norm_arrived.record()
        return norm

    def _await_norm(self) -> torch.Tensor:
        if self._norm_arrived is not None:
            self._norm_arrived.synchronize()
        norm = torch.scalar_tensor(abs(self._norm_array.item() * self._factor), dtype=torch.float64).float()
        if self.scaler is not None:
            self.scaler.check_overflow(float(norm))
        return norm

    def _launch_adam(self, norm: torch.Tensor | None, max_norm: float) -> None:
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
        if self._settings_sent is not None:
            self._settings_sent.synchronize()  # the previous row may not have left yet
        self._settings_array[0] = row
        if self._settings_sent is not None:
            self._settings.copy_(self._host_settings, non_blocking=True)
            self._settings_sent.record()
        for owner in self._owners:
            owner.state.update(owner.flat.gradients, self._settings, norm=norm, loss_scale=self._divisor)
