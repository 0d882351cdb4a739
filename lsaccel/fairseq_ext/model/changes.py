"""Noticing, in microseconds, that a module has gained a hook or has been altered since it was examined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from fairseq.modules import FairseqDropout
from torch.nn.modules import module as torch_module

from lsaccel.engine.flat import Transient

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BYPASSED_METHODS = ("forward", "residual_connection", "get_targets", "get_normalized_probs")
_SETTINGS = ("p", "apply_during_inference", "activation_fn", "embed_scale", "normalize_before", "scaling", "eps")


class Verdict:
    """Why a module cannot be fused, if it cannot, with enough of its state to tell when to look again."""

    def __init__(self, module: torch.nn.Module, examine: Callable[[Any], str | None]) -> None:
        self._reason = examine(module)
        modules = list(module.modules())
        self.dropouts = [part for part in modules if isinstance(part, FairseqDropout)]
        self._setting_owners = [vars(part) for part in modules for name in _SETTINGS if name in vars(part)]
        self._setting_names = [name for part in modules for name in _SETTINGS if name in vars(part)]
        # The module's own hooks run whatever its forward does.
        self._hooks = [getattr(part, name) for part in modules[1:] for name in _HOOKS]
        self._hooks += [getattr(torch_module, f"_global{name}") for name in _HOOKS]
        self._own_attributes, *self._attributes = (vars(part) for part in modules)
        self._members = [members for part in modules for members in (part._modules, part._parameters) if members]
        self._known_members = [dict(members) for members in self._members]
        self._known_state = self._state()

    @property
    def reason(self) -> str | None:
        return self._reason or ("a module has a hook" if any(self._hooks) else None)

    def current(self) -> bool:
        try:
            return self._members == self._known_members and self._state() == self._known_state
        except RuntimeError:  # a parameter was replaced, so two tensors were compared
            return False

    def describes_same(self, earlier: Verdict) -> bool:
        """Whether a description made at the time of `earlier` still holds."""
        members = [
            [id(member) for group in known._known_members for member in group.values()] for known in (self, earlier)
        ]
        return members[0] == members[1] and self._known_state[1] == earlier._known_state[1]

    def _state(self) -> tuple[list[Any], list[Any]]:
        # A method that is patched on an instance adds an attribute. The trainer adds harmless ones to the model.
        patches = [*map(len, self._attributes), *filter(self._own_attributes.__contains__, _BYPASSED_METHODS)]
        return patches, list(map(dict.get, self._setting_owners, self._setting_names))


def verdict(module: torch.nn.Module, examine: Callable[[Any], str | None]) -> Verdict:
    """The module's verdict: the same object for as long as the module stays as it is."""
    holder = transient(module, "_lsaccel_verdict")
    if holder.value is None or not holder.value.current():
        holder.value = Verdict(module, examine)
    return holder.value


def transient(module: torch.nn.Module, name: str) -> Transient:
    attributes = vars(module)
    return attributes[name] if name in attributes else attributes.setdefault(name, Transient())


def gradient_hooks(parameter: torch.Tensor) -> list[Any]:
    """The dictionaries that will hold the parameter's hooks, which PyTorch only makes for the first one."""
    if not parameter.is_floating_point():
        return []
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    parameter.register_hook(lambda gradient: None).remove()
    parameter.register_post_accumulate_grad_hook(lambda tensor: None).remove()
    parameter.requires_grad_(trainable)
    return [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
