"""How a module hands its weights to the blocks.

A module describes itself with a function of `bind`. `bind(*tensors)` returns the blocks' handle for
those tensors stacked along their first dimension, so one description serves autograd, flat buffers
and decoding.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from lsaccel.blocks.linear import Linear
from lsaccel.engine.params.storage import stacked
from lsaccel.ops.contract import Parameter
from lsaccel.ops.layer_norm import Norm


class Slice(NamedTuple):
    """Rows `start` to `stop` of a tensor. A description that binds one slice of a tensor binds the rest too."""

    tensor: torch.Tensor
    start: int
    stop: int


Weight = torch.Tensor | Slice


class Bind(Protocol):
    def __call__(self, *weights: Weight | None, dtype: torch.dtype | None = None) -> Any:
        """A `Parameter` for the weights, or None if they are None. It has the pass's type unless `dtype` is given."""


def tensor_of(weight: Weight) -> torch.Tensor:
    return weight.tensor if isinstance(weight, Slice) else weight


def as_tensors(weights: Iterable[Any]) -> list[torch.Tensor]:
    return [w.tensor.detach()[w.start : w.stop] if isinstance(w, Slice) else w for w in weights]


def linear(bind: Bind, *modules: Any) -> Linear:
    """`torch.nn.Linear` modules over one input, as one product."""
    return Linear(bind(*(module.weight for module in modules)), biases(bind, modules))


def biases(bind: Bind, modules: Sequence[Any]) -> Parameter | None:
    """The modules' biases as one vector, with constant zeros for a module that has none. None if none has one."""
    present = next((module.bias for module in modules if module.bias is not None), None)
    if present is None:
        return None
    zeros = functools.partial(_zeros, present.dtype, present.device)
    return bind(*(zeros(module.out_features) if module.bias is None else module.bias for module in modules))


@functools.cache  # a description that is made again must name the same tensors
@torch.inference_mode(False)
def _zeros(dtype: torch.dtype, device: torch.device, size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=dtype, device=device)


def norm(bind: Bind, module: Any) -> Any:
    """A `torch.nn.LayerNorm`, or None for None."""
    return None if module is None else Norm(bind(module.weight), bind(module.bias), module.eps)


def constants(usual_dtype: torch.dtype) -> Bind:
    """Binds weights that get no gradient."""

    def bind(*weights: Weight | None, dtype: torch.dtype | None = None) -> Parameter | None:
        if weights[0] is None:
            return None
        return Parameter(stacked(as_tensors(weights)).to(dtype or usual_dtype), trainable=False)

    return bind


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The blocks choose their own types."""
    return contextlib.nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    """The type that autocast asks for, or else that of `x`."""
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype


def parameters_in(description: Any) -> Iterator[Parameter]:
    """Every handle in a description, in order; a shared one comes each time it is used."""
    if isinstance(description, Parameter):
        yield description
    elif isinstance(description, (tuple, list)):
        for part in description:
            yield from parameters_in(part)


def trains(description: Any) -> bool:
    return any(handle.trainable for handle in parameters_in(description))
