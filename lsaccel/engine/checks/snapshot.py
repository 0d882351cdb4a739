"""Finds the changes to a module that a description would bypass, and notices a new one in microseconds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from lsaccel.engine import torch_private
from lsaccel.engine.checks.provenance import Watch, change_in
from lsaccel.engine.params.flat import Transient

Result = TypeVar("Result")

# These change in the ordinary course of training. Callers look at the modes of dropout modules themselves.
_UNWATCHED = ("training", "num_updates")
# Peft keeps these private or changes them in place, and they decide which adapters act.
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
CALL = ("__call__", "forward")  # the methods that run when a module is called


class Snapshot:
    """The classes, children, parameters, buffers and public attributes of a module and of all below it.

    Every attribute is watched, so no list of names has to follow what the toolkits' descriptions read.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._modules = modules = list(module.modules())
        self._code = Watch()  # the names that the results' checks of provenance have read
        # The module's own hooks run whatever its forward does.
        self._hooks = [hooks for part in modules[1:] for hooks in torch_private.module_hooks(part)]
        self._hooks += torch_private.global_module_hooks()
        self.is_sharded = is_sharded(module)
        # FSDP swaps a module's parameters at every call, and such a module is described anew each time.
        kinds = slice(None, None, 2 if self.is_sharded else 1)
        self._members = [table for part in modules for table in torch_private.members(part)[kinds]]
        self._known_members = [dict(table) for table in self._members]
        self._attributes = [vars(part) for part in modules]
        watched = [(table, name) for table in self._attributes for name in table if _is_watched(name, table[name])]
        self._owners, self._names = [table for table, _ in watched], [name for _, name in watched]
        *self._known_state, values = self._state()
        known = zip(self._names, values, strict=True)
        self._known_state.append([copy.copy(value) if name in _ADAPTER_STATE else value for name, value in known])
        self._results: dict[Hashable, Any] = {}

    def has_inner_hooks(self) -> bool:
        return any(self._hooks)

    def cached(self, examine: Callable[..., Result], *args: Hashable) -> Result:
        """`examine(module, *args)`, worked out once for as long as the module stays as it is."""
        key = (examine, *args)
        if key not in self._results:
            with self._code.collecting():
                self._results[key] = examine(self.module, *args)
        return self._results[key]

    def is_current(self) -> bool:
        try:
            alike = self._members == self._known_members and self._state() == self._known_state
            return alike and self._code.is_current()
        except (RuntimeError, ValueError):  # something was replaced, so tensors or arrays were compared
            return False

    def _state(self) -> list[list[Any]]:
        return [
            list(map(type, self._modules)),
            list(map(len, self._attributes)),  # shows a new attribute, such as a method patched on an instance
            list(map(dict.get, self._owners, self._names)),
        ]


def snapshot(module: torch.nn.Module) -> Snapshot:
    """The same object for as long as the module stays as it is."""
    holder = transient(module, "_lsaccel_snapshot")
    if holder.value is None or holder.value.module is not module or not holder.value.is_current():
        holder.value = Snapshot(module)
    return holder.value


def transient(module: torch.nn.Module, name: str) -> Transient:
    """A place on the module for state that its copies and pickles must not get."""
    attributes = vars(module)
    return attributes[name] if name in attributes else attributes.setdefault(name, Transient())


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` was applied to it or to a part of it. This does without FSDP's slow import."""
    return any(hasattr(kind, "reshard") for kind in set(map(type, module.modules())))


def has_own_hooks(module: torch.nn.Module) -> bool:
    return any(torch_private.module_hooks(module))


def alteration(module: torch.nn.Module, package: str) -> str | None:
    """Why reading the module's weights is not the same as calling it, apart from hooks. Follows the module's name."""
    if "forward" in vars(module):
        return "has a patched forward method"
    if change := change_in(package, module, type(module), CALL, rehearsed=True):
        return f"runs code of the user's: {change}"
    others = vars(module) | dict(module.named_buffers(recurse=False))
    if any(isinstance(others.get(name), torch.Tensor) for name in ("weight", "bias")):
        return "has a weight that is not a Parameter, as under pruning"
    return None


def _is_watched(name: str, value: object) -> bool:
    return (
        (name in _ADAPTER_STATE or not name.startswith("_"))
        and name not in _UNWATCHED
        and not isinstance(value, torch.Tensor)
    )
