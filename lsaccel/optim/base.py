"""`torch.optim.Optimizer`'s interface for the fused optimizers."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lsaccel.engine.backend import is_capturing
from lsaccel.engine.params.flat import move_loose_parameters
from lsaccel.engine.params.storage import with_own_storage
from lsaccel.engine.torch_private import without_compiling
from lsaccel.errors import UserError
from lsaccel.ops.adam import Settings
from lsaccel.optim.flat_optimizer import FlatOptimizer
from lsaccel.optim.groups import WatchedGroup, on_gpu
from lsaccel.optim.rules.state import Member, Rule
from lsaccel.optim.shards import global_norm, is_sharded

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_GRAD = operator.attrgetter("grad")
_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class BaseOptimizer(torch.optim.Optimizer):
    """Keeps a `FlatOptimizer` in step with `param_groups` and `state`. A subclass says what its groups mean.

    `GradScaler` needs no synchronisation. After one ordinary step, `step` can be captured in a CUDA graph;
    schedulers go on working between its replays.

    `max_grad_norm` clips the norm over all groups, after unscaling, and skips a step whose norm is not finite.
    `grad_norm` then holds the latest norm before clipping, on the device. `.grad` itself is never changed.

    Parameters that own their memory move into one buffer when they are added. Change a group
    through `param_groups`: the dictionaries passed to the constructor are copied.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf` around `step`
    _RULE_KEYS: tuple[str, ...] = ()  # what `_rule` reads from a group

    grad_norm: torch.Tensor | None
    _flat: FlatOptimizer | None
    _trainers_clipping: tuple[float, torch.Tensor] | None
    _captured: bool

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any], max_grad_norm: float | None) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, but is {max_grad_norm}")
        self._max_grad_norm = max_grad_norm
        self._forget_device_state()
        self._constructed = False
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._constructed = True
        move_loose_parameters(member.parameter for member in self._members())

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuses bad settings. It may add to the group."""
        raise NotImplementedError

    def _rule(self, group: dict[str, Any], position: int) -> tuple[Rule, int]:
        """The rule of a group's parameter, and which of the group's `_settings` it reads."""
        raise NotImplementedError

    def _settings(self, group: dict[str, Any]) -> list[Settings]:
        """As many rows for each group, without clipping."""
        raise NotImplementedError

    def _update_shards(self, divisor: torch.Tensor | None, skip: torch.Tensor | None) -> None:
        """The step for DTensor parameters, whose gradients are to be divided by `divisor`."""
        raise UserError(f"{type(self).__name__} needs whole matrices, and FSDP has cut them into shards. Use AdamW.")

    def _saved_step(self, step: torch.Tensor | int) -> torch.Tensor | int:
        return torch.as_tensor(step).to("cpu", torch.float32)

    def clip_next_step(self, max_norm: float, device: torch.device) -> torch.Tensor:
        """Takes over a trainer's clipping. The next step puts the norm in the returned tensor."""
        self._trainers_clipping = max_norm, torch.full((), torch.inf, device=device)
        return self._trainers_clipping[1]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._captured:
            raise RuntimeError("a CUDA graph has captured this optimizer, and would not update new parameters")
        if "max_grad_norm" in param_group:
            raise ValueError("max_grad_norm applies to all groups together; pass it to the optimizer itself")
        group = WatchedGroup(param_group)
        super().add_param_group(group)
        try:
            self._check_group(group)
            for parameter in group["params"]:
                if parameter.dtype not in _FLOAT_TYPES and (parameter.dtype != torch.float64 or parameter.is_cuda):
                    raise TypeError(f"parameters must be float32, float16 or bfloat16, not {parameter.dtype}")
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        if self._constructed:
            move_loose_parameters(member.parameter for member in self._members())

    @without_compiling
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if any(map(getattr, map(_GRAD, self._parameters()), itertools.repeat("is_sparse"), itertools.repeat(False))):
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients; torch.optim.SparseAdam does")
        loss_scale, skip = (_flag(getattr(self, name, None)) for name in ("grad_scale", "found_inf"))
        (self._step_on_shards if self._has_shards() else self._step_on_flat)(loss_scale, skip)
        if self._trainers_clipping is not None and self.grad_norm is not None:
            self._trainers_clipping[1].copy_(self.grad_norm)
        self._trainers_clipping = None
        return loss

    def _step_on_flat(self, loss_scale: torch.Tensor | None, skip: torch.Tensor | None) -> None:
        flat = self._follow_changes()
        if flat is None or not (updated := flat.gather_gradients(skip_missing=True, replace_grad=False)):
            return
        if len(self._shown) < len(flat.entries):  # as in torch, a parameter gets state with its first gradient
            self._show_state(flat, [parameter for parameter in updated if parameter not in self._shown])
        self._refresh_settings(flat)
        norm = None
        if self._clipping_limit() is not None:
            norm = flat.gradient_norm()
            self.grad_norm = (norm if loss_scale is None else norm / loss_scale.to(norm))[0].float()
        flat.update(norm=norm, loss_scale=loss_scale, skip=skip, follow_copy=True)
        _count_writes(updated)

    def _step_on_shards(self, loss_scale: torch.Tensor | None, skip: torch.Tensor | None) -> None:
        limit = self._clipping_limit()
        if limit is None and skip is None:
            return self._update_shards(None, None)
        # An overflow may lie in one rank's shard alone. The whole norm tells every rank of it.
        norm = global_norm(list(self._parameters()))
        divisor = torch.ones_like(norm) if loss_scale is None else loss_scale[0]
        self.grad_norm = norm / divisor
        excess = ((self.grad_norm + _CLIP_EPSILON) / (limit or torch.inf)).clamp(min=1.0)
        return self._update_shards(divisor * excess, (~self.grad_norm.isfinite()).float())

    def _has_shards(self) -> bool:
        return any(map(is_sharded, set(map(type, self._parameters()))))

    def _parameters(self) -> Iterator[torch.Tensor]:
        """There may be a thousand, and a small model waits on the host, so each step's loops over them stay in C."""
        return itertools.chain.from_iterable(group["params"] for group in self.param_groups)

    def before_replay(self) -> None:
        """For `lsaccel.nn.graphed`: does the host's part of a `step` that a graph is about to repeat."""
        self._follow_changes()
        _count_writes(list(self._shown))

    def state_dict(self) -> dict[str, Any]:
        """What the stock optimizer saves, with a `master` entry for each parameter that has fp32 master weights."""

        def steps_as_in_stock(_: Any, saved: dict[str, Any]) -> None:
            for key, entry in saved["state"].items():
                if "step" in entry:
                    saved["state"][key] = entry | {"step": self._saved_step(entry["step"])}

        with self.register_state_dict_post_hook(steps_as_in_stock, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, or the stock optimizer's. Captured graphs stay valid."""
        if self._has_shards():
            return super().load_state_dict(state_dict)
        # torch would round 16-bit parameters' moments, so it gets only the groups.
        entries: list[Any] = []
        rates = [group["lr"] for group in self.param_groups]

        def withhold_entries(_: Any, final: dict[str, Any]) -> dict[str, Any]:
            groups = [dict(group) for group in final["param_groups"]]
            for group in groups:
                count = {"step": group.pop("step")} if "step" in group else {}  # apex counts in the group
                entries.extend((entry := final["state"].get(key)) and count | entry for key in group["params"])
            return {**final, "state": {}, "param_groups": groups}

        def restore_entries(_: Any) -> None:
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            for group, rate in zip(self.param_groups, rates, strict=True):
                if self._captured:  # the graph reads the learning rate from where it was then
                    group["lr"] = rate.fill_(float(group["lr"])) if on_gpu(rate) else float(group["lr"])
            self.state = defaultdict(dict, {p: entry for p, entry in zip(parameters, entries, strict=True) if entry})
            if self.state or self._flat is not None:
                self._rebuild()
            self._watch_groups()

        with (
            self.register_load_state_dict_pre_hook(withhold_entries),
            self.register_load_state_dict_post_hook(restore_entries, prepend=True),
        ):
            return super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_max_grad_norm": self._max_grad_norm, "_constructed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_flat" not in vars(self):  # a copy or a pickle, rather than load_state_dict
            self._forget_device_state()
        earlier = getattr(self, "param_groups", state["param_groups"])
        super().__setstate__(state)
        # Another optimizer's groups may lack some settings, such as the kind of weight decay.
        self.param_groups = [WatchedGroup(old | new) for old, new in zip(earlier, self.param_groups, strict=True)]

    def _forget_device_state(self) -> None:
        self.grad_norm = None
        self._trainers_clipping = None
        self._flat = None
        self._shown: set[torch.Tensor] = set()  # the parameters whose entries in `state` are `_flat`'s memory
        self._built_for: list[Any] = []
        self._parameter_marks: list[Any] = []
        self._state_marks: list[int] | None = []
        self._captured = False

    def _members(self) -> list[Member]:
        """A frozen parameter gets state only once it trains. Shards are never flat."""
        if self._has_shards():
            return []
        return [
            Member(parameter, rule, row * len(self.param_groups) + index)
            for index, group in enumerate(self.param_groups)
            for position, parameter in enumerate(group["params"])
            if parameter.requires_grad or parameter.grad is not None or self.state.get(parameter)
            for rule, row in [self._rule(group, position)]
        ]

    def _mark_parameters(self) -> list[Any]:
        """Changes when a parameter moves, joins, leaves, begins to train or gets another rule."""
        return [
            [p.data_ptr() for p in group["params"] if p.requires_grad or p.grad is not None]
            + [group[key] for key in self._RULE_KEYS]
            for group in self.param_groups
        ]

    def _mark_state(self) -> list[int] | None:
        """Changes when anything in `state` is replaced or moved. None if it holds more than tensors."""
        values = itertools.chain.from_iterable(map(dict.values, self.state.values()))
        try:
            return [*map(id, self.state), *map(torch.Tensor.data_ptr, values)]
        except TypeError:
            return None

    def _follow_changes(self) -> FlatOptimizer | None:
        """Makes the flat state agree with `param_groups` and `state`, which anyone may have changed."""
        marks = self._mark_parameters(), self._mark_state()
        if marks[1] is None or marks != (self._parameter_marks, self._state_marks):
            if self._flat is None or self._layout() != self._built_for or self._state_was_replaced(self._flat):
                self._rebuild()
            self._parameter_marks, self._state_marks = self._mark_parameters(), self._mark_state()
        return self._flat

    def _layout(self) -> list[Any]:
        return [(id(parameter), parameter.data_ptr(), *rest) for parameter, *rest in self._members()]

    def _state_was_replaced(self, flat: FlatOptimizer) -> bool:
        for parameter, views in flat.entries.items():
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
                "the optimizer's parameters must not move or change once a CUDA graph captures it; "
                "run one ordinary step before capturing"
            )
        saved = {parameter: entry for parameter, _, _ in members if (entry := self.state.get(parameter))}
        self._shown, self._state_marks = set(), None
        if self._captured:  # an entry may hold another parameter's memory, which is about to be overwritten
            saved = {p: {k: v.clone() if torch.is_tensor(v) else v for k, v in e.items()} for p, e in saved.items()}
        else:
            self._flat = None  # frees the old memory first, if `state` has let go of it
            self._flat, self._built_for = FlatOptimizer(members) if members else None, self._layout()
        if self._flat is not None:
            for parameter, entry in saved.items():
                needed = self._flat.entries[parameter].keys() - {"step", "master"}
                if needed.isdisjoint(entry) and any(torch.is_tensor(v) and v.dim() for v in entry.values()):
                    raise ValueError(f"this is another optimizer's state: it has {list(entry)}, not {sorted(needed)}")
            for parameter in self._flat.entries if self._captured else saved:
                self._flat.restore(parameter, saved.get(parameter, {}))
            self._show_state(self._flat, list(self._flat.entries if self._captured else saved))

    def _show_state(self, flat: FlatOptimizer, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            views = {name: with_own_storage(view) for name, view in flat.entries[parameter].items()}
            self.state[parameter] = self.state.get(parameter, {}) | views
        self._shown.update(parameters)

    def _refresh_settings(self, flat: FlatOptimizer) -> None:
        self._watch_groups()
        capturing = any(map(is_capturing, flat.settings))
        self._captured |= capturing
        for index, group in enumerate(self.param_groups):
            if on_gpu(group["lr"]):
                for settings in flat.settings.values():
                    settings[index :: len(self.param_groups), 0].copy_(group["lr"].reshape(()))
            elif capturing and (isinstance(group["lr"], torch.Tensor) or not isinstance(group, WatchedGroup)):
                raise RuntimeError("a CUDA graph can follow only a float or a GPU tensor in the optimizer's own groups")

    def _watch_groups(self) -> None:
        self._send_settings()
        for group in self.param_groups:
            if isinstance(group, WatchedGroup):
                group.on_change = weakref.WeakMethod(self._send_settings)

    @without_compiling
    def _send_settings(self) -> None:
        if self._flat is not None:
            clipping = {"max_norm": self._clipping_limit() or 0.0, "clip_epsilon": _CLIP_EPSILON}
            rows = zip(*map(self._settings, self.param_groups), strict=True)
            self._flat.send_settings([row._replace(**clipping) for alike in rows for row in alike])

    def _clipping_limit(self) -> float | None:
        if self._trainers_clipping is None:
            return self._max_grad_norm
        return min(self._trainers_clipping[0], self._max_grad_norm or torch.inf)


def _count_writes(parameters: list[torch.Tensor]) -> None:
    """Autograd cannot see a kernel's writes, and must refuse a backward pass that saved the old weights."""
    torch.autograd.graph.increment_version(parameters)


def _flag(value: torch.Tensor | None) -> torch.Tensor | None:
    return None if value is None else value.float().reshape(1)
