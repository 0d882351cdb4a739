"""Keeps PyTorch's tracers out of the fused code, whose launches they cannot see."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from lsaccel.engine.torch_private import without_compiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compile` compiles the code around `function`. `torch.jit.trace`, which would drop it, is refused."""

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.jit.is_tracing():
            raise RuntimeError(
                f"torch.jit.trace cannot record lsaccel's {function.__qualname__}; "
                "load the state_dict into torch.nn's modules and trace those"
            )
        return function(*args, **kwargs)

    return without_compiling(checked)
