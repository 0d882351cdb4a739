"""Adam and AdamW for plain PyTorch, in one pass over memory."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lsaccel.engine.backend import is_capturing
from lsaccel.engine.params.flat import move_loose_parameters
from lsaccel.engine.params.storage import with_own_storage
from lsaccel.engine.torch_private import without_compiling
from lsaccel.optim.flat_adam import FlatAdam
from lsaccel.optim.groups import WatchedGroup, check_settings, on_gpu, settings_row
from lsaccel.optim.state import Member

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class FusedAdam(torch.optim.Optimizer):
    """`torch.optim.Adam`, or `AdamW` with `decoupled_weight_decay`, in a few launches for any number of parameters.

    16-bit parameters get fp32 moments and master weights. `GradScaler` needs no synchronisation. After one
    ordinary step, `step` can be captured in a CUDA graph; schedulers go on working between its replays.

    `max_grad_norm` clips the norm over all groups, after unscaling, and skips a step whose norm is not finite.
    `grad_norm` then holds the latest norm before clipping, on the device. `.grad` itself is never changed.

    `foreach`, `fused` and `capturable` choose among torch's implementations of one update. Here there is one,
    which is both fused and capturable. They are kept in the groups, for a torch optimizer that loads the state.

    Parameters that own their memory move into one buffer when they are added. Change a group
    through `param_groups`: the dictionaries passed to the constructor are copied.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf` around `step`

    grad_norm: torch.Tensor | None
    _adam: FlatAdam | None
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
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, but is {max_grad_norm}")
        self._max_grad_norm = max_grad_norm
        self._forget_device_state()
        self._constructed = False
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        defaults |= {"maximize": maximize, "foreach": foreach, "capturable": capturable}
        defaults |= {"differentiable": differentiable, "fused": fused, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, defaults)
        self._constructed = True
        move_loose_parameters(member.parameter for member in self._members())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._captured:
            raise RuntimeError("a CUDA graph has captured this optimizer, and would not update new parameters")
        if "max_grad_norm" in param_group:
            raise ValueError("max_grad_norm applies to all groups together; pass it to FusedAdam itself")
        group = WatchedGroup(param_group)
        check_settings(self.defaults | group)
        super().add_param_group(group)
        for parameter in group["params"]:
            if parameter.dtype not in _FLOAT_TYPES and (parameter.dtype != torch.float64 or parameter.is_cuda):
                self.param_groups.pop()
                raise TypeError(f"FusedAdam takes float32, float16 or bfloat16 parameters, not {parameter.dtype}")
        if self._constructed:
            move_loose_parameters(parameter for parameter in group["params"] if parameter.requires_grad)

    @without_compiling
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if any(p.grad is not None and p.grad.is_sparse for group in self.param_groups for p in group["params"]):
            raise RuntimeError("FusedAdam does not support sparse gradients; torch.optim.SparseAdam does")
        adam = self._follow_changes()
        if adam is None or not (updated := adam.gather_gradients(skip_missing=True, replace_grad=False)):
            return loss
        if len(self._shown) < len(adam.entries):  # as in torch, a parameter gets state with its first gradient
            self._show_state(adam, [parameter for parameter in updated if parameter not in self._shown])
        self._refresh_settings(adam)
        loss_scale, skip = (_flag(getattr(self, name, None)) for name in ("grad_scale", "found_inf"))
        norm = None
        if self._max_grad_norm is not None:
            norm = adam.gradient_norm()
            self.grad_norm = (norm if loss_scale is None else norm / loss_scale.to(norm))[0].float()
        adam.update(norm=norm, loss_scale=loss_scale, skip=skip, follow_copy=True)
        _count_writes(updated)
        return loss

    def before_replay(self) -> None:
        """For `lsaccel.nn.graphed`: does the host's part of a `step` that a graph is about to repeat."""
        self._follow_changes()
        _count_writes(list(self._shown))

    def state_dict(self) -> dict[str, Any]:
        """What `torch.optim.Adam` saves, with a `master` entry for each 16-bit parameter."""

        def steps_as_in_torch(_: Any, saved: dict[str, Any]) -> None:
            for key, entry in saved["state"].items():
                if "step" in entry:
                    saved["state"][key] = entry | {"step": torch.as_tensor(entry["step"]).to("cpu", torch.float32)}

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
                    group["lr"] = rate.fill_(float(group["lr"])) if on_gpu(rate) else float(group["lr"])
            self.state = defaultdict(dict, {p: dict(entries[i]) for i, p in enumerate(parameters) if entries[i]})
            if self.state or self._adam is not None:
                self._rebuild()
            self._watch_groups()

        with (
            self.register_load_state_dict_pre_hook(withhold_entries),
            self.register_load_state_dict_post_hook(restore_entries, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_max_grad_norm": self._max_grad_norm, "_constructed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_adam" not in vars(self):  # a copy or a pickle, rather than load_state_dict
            self._forget_device_state()
            if "fused" not in state["defaults"]:  # the first release's, whose parameters were views of one storage
                for parameter in (parameter for group in state["param_groups"] for parameter in group["params"]):
                    parameter.data = with_own_storage(parameter.detach())
                state["defaults"]["fused"] = None
        earlier = getattr(self, "param_groups", state["param_groups"])
        super().__setstate__(state)
        # Before torch 2.6, Adam's and AdamW's groups do not say which kind of decay they use.
        self.param_groups = [WatchedGroup(old | new) for old, new in zip(earlier, self.param_groups, strict=True)]

    def _forget_device_state(self) -> None:
        self.grad_norm = None
        self._adam = None
        self._shown: set[torch.Tensor] = set()  # the parameters whose entries in `state` are `_adam`'s memory
        self._built_for: list[Any] = []
        self._parameter_marks: list[Any] = []
        self._state_marks: list[int] | None = []
        self._captured = False

    def _members(self) -> list[Member]:
        """A frozen parameter gets state only once it trains."""
        return [
            Member(parameter, index, bool(group["amsgrad"]))
            for index, group in enumerate(self.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad or parameter.grad is not None or self.state.get(parameter)
        ]

    def _mark_parameters(self) -> list[Any]:
        """Changes when a parameter moves, joins, leaves or begins to train."""
        return [
            ([p.data_ptr() for p in group["params"] if p.requires_grad or p.grad is not None], group["amsgrad"])
            for group in self.param_groups
        ]

    def _mark_state(self) -> list[int] | None:
        """Changes when anything in `state` is replaced or moved. None if it holds more than tensors."""
        values = itertools.chain.from_iterable(map(dict.values, self.state.values()))
        try:
            return [*map(id, self.state), *map(torch.Tensor.data_ptr, values)]
        except TypeError:
            return None

    def _follow_changes(self) -> FlatAdam | None:
        """Makes the flat state agree with `param_groups` and `state`, which anyone may have changed."""
        marks = self._mark_parameters(), self._mark_state()
        if marks[1] is None or marks != (self._parameter_marks, self._state_marks):
            if self._adam is None or self._layout() != self._built_for or self._state_was_replaced(self._adam):
                self._rebuild()
            self._parameter_marks, self._state_marks = self._mark_parameters(), self._mark_state()
        return self._adam

    def _layout(self) -> list[Any]:
        return [(id(parameter), parameter.data_ptr(), *rest) for parameter, *rest in self._members()]

    def _state_was_replaced(self, adam: FlatAdam) -> bool:
        for parameter, views in adam.entries.items():
            entry = self.state.get(parameter) or {}
            for name, view in views.items() if entry or parameter in self._shown else ():
                value = entry.get(name)
                if not isinstance(value, torch.Tensor) or value.data_ptr() != view.data_ptr():
                    return True
        return False

    def _rebuild(self) -> None:
        """Copies `state` into flat memory. The memory is new unless a graph uses it: old tensors may have owners."""
        members = self._members()
        if any(is_capturing(member.parameter.device) for member in members[:1]) or (
            self._captured and self._layout() != self._built_for
        ):
            raise RuntimeError(
                "FusedAdam's parameters must not move or change once a CUDA graph captures it; "
                "run one ordinary step before capturing"
            )
        saved = {parameter: entry for parameter, _, _ in members if (entry := self.state.get(parameter))}
        self._shown, self._state_marks = set(), None
        if self._captured:  # an entry may hold another parameter's memory, which is about to be overwritten
            saved = {p: {k: v.clone() if torch.is_tensor(v) else v for k, v in e.items()} for p, e in saved.items()}
        else:
            self._adam = None  # frees the old memory first, if `state` has let go of it
            self._adam, self._built_for = FlatAdam(members) if members else None, self._layout()
        if self._adam is not None:
            for parameter in self._adam.entries if self._captured else saved:
                self._adam.restore(parameter, saved.get(parameter, {}))
            self._show_state(self._adam, list(self._adam.entries if self._captured else saved))

    def _show_state(self, adam: FlatAdam, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            views = {name: with_own_storage(view) for name, view in adam.entries[parameter].items()}
            self.state[parameter] = self.state.get(parameter, {}) | views
        self._shown.update(parameters)

    def _refresh_settings(self, adam: FlatAdam) -> None:
        self._watch_groups()
        capturing = any(map(is_capturing, adam.settings))
        self._captured |= capturing
        for index, group in enumerate(self.param_groups):
            if on_gpu(group["lr"]):
                for settings in adam.settings.values():
                    settings[index, 0].copy_(group["lr"].reshape(()))
            elif capturing and (isinstance(group["lr"], torch.Tensor) or not isinstance(group, WatchedGroup)):
                raise RuntimeError("a CUDA graph can follow only a float or a GPU tensor in FusedAdam's own groups")

    def _watch_groups(self) -> None:
        self._send_settings()
        for group in self.param_groups:
            if isinstance(group, WatchedGroup):
                group.on_change = weakref.WeakMethod(self._send_settings)

    @without_compiling
    def _send_settings(self) -> None:
        if self._adam is not None:
            self._adam.send_settings([settings_row(group, self._max_grad_norm) for group in self.param_groups])


def _count_writes(parameters: list[torch.Tensor]) -> None:
    """Autograd cannot see a kernel's writes, and must refuse a backward pass that saved the old weights."""
    torch.autograd.graph.increment_version(parameters)


def _flag(value: torch.Tensor | None) -> torch.Tensor | None:
    return None if value is None else value.float().reshape(1)
