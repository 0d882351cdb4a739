"""Quicker ways to the same answers, for what stock asks at every update."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, FairseqEncoder
from omegaconf import DictConfig, ValueNode

from lsaccel.engine.torch_private import children
from lsaccel.fairseq_ext.classes import patched
from lsaccel.fairseq_ext.model.decoder import FusedDecoder

_PLAIN = (bool, int, float, type(None), enum.Enum)
_ONLY_PASS_ON = (None, BaseFairseqModel.set_num_updates, FairseqEncoder.set_num_updates)
_IDLE_IN_TRAINING = (torch.nn.Module.train, FusedDecoder.train)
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


class ModuleWalks:
    """Spares `model.train()` and `model.set_num_updates()` their visit to every module, if it would change nothing."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model: Any = model
        self._survey()

    def train(self) -> None:
        if self._children != self._known_children:
            self._survey()
        if not self._is_idle("train") or not all(map(_is_training, self._modules)):
            self._model.train()

    def set_num_updates(self, num_updates: int) -> None:
        if not self._is_idle("set_num_updates"):
            self._model.set_num_updates(num_updates)

    def are_idle(self) -> bool:
        """Whether both run only stock's code, as of the last `train`."""
        return self._is_idle("train") and self._is_idle("set_num_updates")

    def _is_idle(self, method: str) -> bool:
        edited = patched(BaseFairseqModel, [method], ["modules"]) or patched(FairseqEncoder, [method], ["apply"])
        return method in self._idle and method not in vars(self._model) and not edited

    def _survey(self) -> None:
        self._modules = list(self._model.modules())
        self._children = list(map(children, self._modules))
        self._known_children = [dict(table) for table in self._children]
        # A method that any module has made its own must run.
        self._idle = [
            name
            for name, idle in (("train", _IDLE_IN_TRAINING), ("set_num_updates", _ONLY_PASS_ON))
            if all(name not in vars(module) and getattr(type(module), name, None) in idle for module in self._modules)
        ]
