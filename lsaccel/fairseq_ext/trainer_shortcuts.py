"""Quicker ways to the same answers, for two things that stock asks at every update."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, FairseqEncoder
from omegaconf import DictConfig, ValueNode

_PLAIN = (bool, int, float, type(None), enum.Enum)
_ONLY_PASS_ON = (None, BaseFairseqModel.set_num_updates, FairseqEncoder.set_num_updates)
_is_training = operator.attrgetter("training")


def shorten_config_lookups() -> None:
    """OmegaConf validates and resolves on every read, a hundred times an update. Plain values need neither.

    Nothing is cached, so changes to a config are seen at once.
    """
    stock_getattr = DictConfig.__getattr__
    if stock_getattr.__module__ == __name__:
        return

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

    DictConfig.__getattr__ = __getattr__  # type: ignore[method-assign,assignment]


class ModuleWalks:
    """Stands in for `model.train` and `model.set_num_updates`, which visit every module, mostly to change nothing."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._survey()

    def stand_ins(self) -> dict[str, Callable[..., Any]]:
        """The methods that can be spared, by name. One that any module has made its own is left out."""
        if self._children() != self._known_children:
            self._survey()
        return {name: getattr(self, name) for name in self._spared if name not in vars(self._model)}

    def train(self, mode: bool = True) -> torch.nn.Module:
        if mode is True and all(map(_is_training, self._modules)):
            return self._model
        return torch.nn.Module.train(self._model, mode)

    def set_num_updates(self, num_updates: int) -> None:
        """No module listens."""

    def _children(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._child_tables)))

    def _survey(self) -> None:
        self._modules = list(self._model.modules())
        self._child_tables = [module._modules for module in self._modules]
        self._known_children = self._children()
        self._spared = [
            name
            for name, idle in (("train", (torch.nn.Module.train,)), ("set_num_updates", _ONLY_PASS_ON))
            if all(name not in vars(module) and getattr(type(module), name, None) in idle for module in self._modules)
        ]
