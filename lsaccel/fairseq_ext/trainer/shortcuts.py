"""Quicker ways to the same answers, for what stock asks at every update."""

from __future__ import annotations

import contextlib
import enum
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fairseq.models import BaseFairseqModel, FairseqEncoder
from omegaconf import DictConfig, ValueNode

from lsaccel_startup.fairseq_repairs.patching import overlay

_PLAIN = (bool, int, float, type(None), enum.Enum)
_ONLY_PASS_ON = (None, BaseFairseqModel.set_num_updates, FairseqEncoder.set_num_updates)
_is_training = operator.attrgetter("training")


def wrap_config_getattr(stock_getattr: Callable[[DictConfig, str], Any]) -> Callable[[DictConfig, str], Any]:
    """Plain values need no validating or resolving. Nothing is cached, so changes to a config are seen at once."""

    def __getattr__(config: DictConfig, key: str) -> Any:
        content = config.__dict__.get("_content")
        node = content.get(key) if type(content) is dict else None
        if type(node) is DictConfig:
            if type(node.__dict__["_content"]) is dict:
                return node
        elif isinstance(node, ValueNode):
            value = node._val
            if isinstance(value, _PLAIN) or (type(value) is str and "${" not in value and "???" not in value):
                return value
        return stock_getattr(config, key)

    return __getattr__


def _is_finite(tensor: torch.Tensor) -> Any:
    return torch.isfinite(tensor) if tensor.dim() else np.bool_(math.isfinite(tensor))


def _autocast(enabled: bool = True, **options: Any) -> Any:
    idle = not enabled and not torch.is_autocast_enabled()
    return contextlib.nullcontext() if idle else torch.autocast("cuda", enabled=enabled, **options)


# What stock's two `train_step` methods see as `torch` while no profiler runs. Their profiler labels, idle autocast
# and test of the norm take half a millisecond.
PLAIN_TORCH = overlay(
    torch,
    autograd=overlay(torch.autograd, profiler=overlay(torch.autograd.profiler, record_function=contextlib.nullcontext)),
    cuda=overlay(torch.cuda, amp=overlay(torch.cuda.amp, autocast=_autocast)),
    isfinite=_is_finite,
    is_tensor=torch.is_tensor,
)


class ModuleWalks:
    """Stands in for `model.train` and `model.set_num_updates`, which visit every module, mostly to change nothing."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._survey()

    def stand_ins(self) -> dict[str, Callable[..., Any]]:
        """The methods that can be spared, by name. One that any module has made its own is left out."""
        if self._children != self._known_children:
            self._survey()
        return {name: getattr(self, name) for name in self._spared if name not in vars(self._model)}

    def train(self, mode: bool = True) -> torch.nn.Module:
        if mode is True and all(map(_is_training, self._modules)):
            return self._model
        return torch.nn.Module.train(self._model, mode)

    def set_num_updates(self, num_updates: int) -> None:
        """No module listens."""

    def _survey(self) -> None:
        self._modules = list(self._model.modules())
        self._children = [module._modules for module in self._modules]
        self._known_children = [dict(children) for children in self._children]
        self._spared = [
            name
            for name, idle in (("train", (torch.nn.Module.train,)), ("set_num_updates", _ONLY_PASS_ON))
            if all(name not in vars(module) and getattr(type(module), name, None) in idle for module in self._modules)
        ]
