"""Adam and AdamW for plain PyTorch, in one pass over memory."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lsaccel.engine.launches import is_capturing
from lsaccel.ops.adam import Settings
from lsaccel.optim.buffers import Buffer, find_buffers, share_storage
from lsaccel.optim.state import upload

_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class _WatchedGroup(dict[str, Any]):
    """A parameter group that reports changes. A replayed graph runs no Python that could notice them later."""

    on_change: weakref.WeakMethod[Callable[[], None]] | None = None  # weak, so the optimizer's memory is freed at once

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if self.on_change is not None and (report := self.on_change()) is not None:
            report()

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class FusedAdam(torch.optim.Optimizer):
    """`torch.optim.Adam`, or `AdamW` with `decoupled_weight_decay`, in a few launches for any number of parameters.

    16-bit parameters get fp32 moments and master weights. `GradScaler` needs no synchronisation. After one
    ordinary step, `step` can be captured in a CUDA graph; schedulers go on working between its replays.

    `max_grad_norm` clips the norm over all groups, after unscaling, and skips a step whose norm is not finite.
    `grad_norm` then holds the latest norm before clipping, on the device. `.grad` itself is never changed.

    Parameters that own their memory become views of one buffer when they are added. Change a group
    through `param_groups`: the dictionaries passed to the constructor are copied.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf` around `step`

    grad_norm: torch.Tensor | None
    _settings: dict[torch.device, torch.Tensor]
    _captured: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, but is {max_grad_norm}")
        self._max_grad_norm = max_grad_norm
        self._forget_device_state()
        self._constructed = False
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, {**defaults, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay})
        self._constructed = True
        share_storage([parameter for parameter, _, _ in self._members()])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._captured:
            raise RuntimeError("a CUDA graph has captured this optimizer, and would not update new parameters")
        if "max_grad_norm" in param_group:
            raise ValueError("max_grad_norm applies to all groups together; pass it to FusedAdam itself")
        group = _WatchedGroup(param_group)
        _check_settings(self.defaults | group)
        super().add_param_group(group)
        for parameter in group["params"]:
            if parameter.dtype not in _FLOAT_TYPES and (parameter.dtype != torch.float64 or parameter.is_cuda):
                self.param_groups.pop()
                raise TypeError(f"FusedAdam takes float32, float16 or bfloat16 parameters, not {parameter.dtype}")
        self._settings = {}  # they need another row
        if self._constructed:
            share_storage([parameter for parameter in group["params"] if parameter.requires_grad])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._bind()
        work = [(buffer.state, gradients) for buffer in self._buffers if (gradients := buffer.gradients()) is not None]
        if not work:
            return loss
        self._refresh_settings()
        loss_scale, skip = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
        norm = None
        if self._max_grad_norm is not None:
            norm = work[0][0].total_norm([state.square_sums(gradients) for state, gradients in work])
            self.grad_norm = (norm[0] if loss_scale is None else norm[0] / loss_scale.to(norm).reshape(())).float()
        for state, gradients in work:
            device = gradients.device
            state.update(
                gradients,
                self._settings[device],
                norm=None if norm is None else norm.to(device),
                loss_scale=_flag(loss_scale, device),
                skip=_flag(skip, device),
                follow_copy=True,
            )
        return loss

    def state_dict(self) -> dict[str, Any]:
        """What `torch.optim.Adam` saves, with a `master` entry for each 16-bit parameter."""

        def steps_as_in_torch(_: Any, saved: dict[str, Any]) -> None:
            entries = saved["state"].items()
            saved["state"] = {key: entry | {"step": entry["step"].cpu().float()} for key, entry in entries if entry}

        with self.register_state_dict_post_hook(steps_as_in_torch, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes state from FusedAdam, `torch.optim.Adam` or `AdamW`. Captured graphs stay valid."""
        # torch would round 16-bit parameters' moments, so it gets only the groups.
        entries: dict[Any, Any] = {}
        rates = [group["lr"] for group in self.param_groups]

        def withhold_entries(_: Any, final: dict[str, Any]) -> dict[str, Any]:
            keys = [key for group in final["param_groups"] for key in group["params"]]
            entries.update((position, final["state"].get(key)) for position, key in enumerate(keys))
            return {**final, "state": {}}

        def restore_entries(_: Any) -> None:
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            for group, rate in zip(self.param_groups, rates, strict=True):
                if self._captured:  # the graph reads the learning rate from where it was then
                    group["lr"] = rate.fill_(float(group["lr"])) if _on_gpu(rate) else float(group["lr"])
            self.state = defaultdict(dict, {p: dict(entries[i]) for i, p in enumerate(parameters) if entries[i]})
            self._bind(restore=True)
            self._watch_groups()

        with (
            self.register_load_state_dict_pre_hook(withhold_entries),
            self.register_load_state_dict_post_hook(restore_entries, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_max_grad_norm": self._max_grad_norm, "_constructed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_buffers" not in vars(self):  # a copy or a pickle, rather than load_state_dict
            self._forget_device_state()
        earlier = getattr(self, "param_groups", state["param_groups"])
        super().__setstate__(state)
        # Before torch 2.6, Adam's and AdamW's groups do not say which kind of decay they use.
        self.param_groups = [_WatchedGroup(old | new) for old, new in zip(earlier, self.param_groups, strict=True)]

    def _forget_device_state(self) -> None:
        self.grad_norm = None
        self._buffers: list[Buffer] = []
        self._signature: list[Any] = []
        self._settings = {}
        self._uploaded: list[Settings] = []
        self._captured = False

    def _members(self) -> list[tuple[torch.Tensor, int, bool]]:
        """A frozen parameter gets state only once it trains."""
        return [
            (parameter, index, bool(group["amsgrad"]))
            for index, group in enumerate(self.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad or parameter.grad is not None or parameter in self.state
        ]

    def _bind(self, restore: bool = False) -> None:
        """Builds the flat state at first use and after parameters have moved, carrying over `self.state`."""
        members = self._members()
        if _signature(members) != self._signature:
            if self._captured or any(is_capturing(parameter.device) for parameter, _, _ in members[:1]):
                raise RuntimeError(
                    "FusedAdam's parameters must not move or change once a CUDA graph captures it; "
                    "run one ordinary step before capturing"
                )
            self._buffers = find_buffers(members)
            self._signature = _signature(members)
            self._settings = {}
        elif not restore and len(self.state) >= len(members):  # deleting an entry resets it, as in torch
            return
        for buffer in self._buffers:
            for slot, parameter in enumerate(buffer.parameters):
                buffer.state.restore(slot, self.state.get(parameter, {}))
                self.state[parameter] = buffer.state.entry(slot)

    def _refresh_settings(self) -> None:
        self._watch_groups()
        capturing = any(map(is_capturing, self._settings))
        self._captured |= capturing
        for index, group in enumerate(self.param_groups):
            if _on_gpu(group["lr"]):
                for settings in self._settings.values():
                    settings[index, 0].copy_(group["lr"].reshape(()))
            elif capturing and (isinstance(group["lr"], torch.Tensor) or not isinstance(group, _WatchedGroup)):
                raise RuntimeError("a CUDA graph can follow only a float or a GPU tensor in FusedAdam's own groups")

    def _watch_groups(self) -> None:
        self._upload_settings()
        for group in self.param_groups:
            if isinstance(group, _WatchedGroup):
                group.on_change = weakref.WeakMethod(self._upload_settings)

    def _upload_settings(self) -> None:
        rows = [_settings_row(group, self._max_grad_norm) for group in self.param_groups]
        if not self._settings:
            devices = {buffer.state.values.device for buffer in self._buffers}
            self._settings, self._uploaded = {device: upload(rows, torch.float64, device) for device in devices}, rows
        if rows == self._uploaded:
            return
        if any(map(is_capturing, self._settings)):
            raise RuntimeError("a CUDA graph would freeze this setting; step the scheduler outside the graph")
        for device, settings in self._settings.items():
            settings.copy_(upload(rows, torch.float64, device))
        self._uploaded = rows


def _check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name} must not be negative, but is {group[name]}")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers from 0 up to, but not including, 1; they are {group['betas']}")


def _settings_row(group: dict[str, Any], max_grad_norm: float | None) -> Settings:
    decay, decoupled = float(group["weight_decay"]), group["decoupled_weight_decay"]
    return Settings(
        0.0 if _on_gpu(group["lr"]) else float(group["lr"]),  # copied on the device instead
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        corrected_epsilon=float(group["eps"]),
        l2=0.0 if decoupled else decay,
        weight_decay=decay if decoupled else 0.0,
        gradient_scale=-1.0 if group["maximize"] else 1.0,
        max_norm=max_grad_norm or 0.0,
        clip_epsilon=_CLIP_EPSILON,
    )


def _on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def _signature(members: list[tuple[torch.Tensor, int, bool]]) -> list[Any]:
    return [(parameter.data_ptr(), group, amsgrad) for parameter, group, amsgrad in members]


def _flag(value: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if value is None else value.to(device, torch.float32, non_blocking=True).reshape(1)
