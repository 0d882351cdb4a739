"""Parameter groups, and the kernels' settings that they stand for."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from lsaccel.ops.adam import Settings


class WatchedGroup(dict[str, Any]):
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


def check_not_negative(group: dict[str, Any], *names: str) -> None:
    for name in names:
        if not group[name] >= 0:
            raise ValueError(f"{name} must not be negative, but is {group[name]}")


def host_rate(group: dict[str, Any]) -> float:
    """The learning rate, unless it is a GPU tensor, which is copied on the device instead."""
    return 0.0 if on_gpu(group["lr"]) else float(group["lr"])


def check_adam_group(group: dict[str, Any]) -> None:
    check_not_negative(group, "lr", "eps", "weight_decay")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers from 0 up to, but not including, 1; they are {group['betas']}")


def adam_settings(group: dict[str, Any], decoupled: bool) -> Settings:
    decay = float(group["weight_decay"])
    return Settings(
        host_rate(group),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        corrected_epsilon=float(group["eps"]),
        l2=0.0 if decoupled else decay,
        weight_decay=decay if decoupled else 0.0,
        gradient_scale=-1.0 if group["maximize"] else 1.0,
    )


def on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda
