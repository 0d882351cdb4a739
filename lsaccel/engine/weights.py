"""How a module hands its weights to the blocks.

A module describes itself with a function of `bind`. `bind(*tensors)` returns the blocks' handle for
those tensors stacked along their first dimension, so one description serves autograd, flat buffers
and decoding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lsaccel.blocks.linear import Linear
from lsaccel.engine.storage import stacked
from lsaccel.ops.contract import Parameter
from lsaccel.ops.layer_norm import Norm

Bind = Callable[..., Any]


def linear(bind: Bind, *modules: Any) -> Linear:
    """`torch.nn.Linear` modules over one input, as one product."""
    if len({module.bias is None for module in modules}) > 1:
        raise ValueError("projections that share an input must all have a bias, or all have none")
    return Linear(bind(*(module.weight for module in modules)), bind(*(module.bias for module in modules)))


def norm(bind: Bind, module: Any) -> Any:
    """A `torch.nn.LayerNorm`, or None for None."""
    return None if module is None else Norm(bind(module.weight), bind(module.bias), module.eps)


def constants(dtype: torch.dtype) -> Bind:
    """Binds weights that get no gradient."""
    return lambda *tensors: None if tensors[0] is None else Parameter(stacked(tensors).to(dtype), trainable=False)


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    """The type that autocast asks for, or else that of `x`."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype


def parameters_in(description: Any) -> Iterator[Parameter]:
    """Every handle in a description, in order; a shared one comes each time it is used."""
    if isinstance(description, Parameter):
        yield description
    elif isinstance(description, (tuple, list)):
        for part in description:
            yield from parameters_in(part)
