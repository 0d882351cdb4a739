"""A throwaway copy of a model that has only some of its layers, so that running it leaves no trace on the model."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module, Parameter

from lsaccel.engine.torch_private import WRAPPING_PACKAGES, checkpointed, children, members

_NARROW = (torch.float16, torch.bfloat16)
_BLANK = frozenset(vars(Module()))


class Replica:
    """`model` is in training mode, with every dropout rate at zero, no hooks and none of lsaccel's state.

    `layers` has the layers to keep of each list, and `left_out` the modules to do without. `widened` turns 16-bit
    weights into fp32. `fixed` are parameters that need no gradient. Weights that stay as they are share their memory.
    """

    def __init__(
        self,
        original: Module,
        device: torch.device,
        layers: Mapping[Module, Sequence[Module]],
        left_out: Collection[Module],
        widened: bool,
        fixed: Collection[str],
    ) -> None:
        self._device, self._layers, self._left_out, self._widened = device, layers, left_out, widened
        self._names = {id(parameter): name for name, parameter in original.named_parameters()}
        self._fixed = fixed
        # Within a call, FSDP has cast the weights that it has gathered, and will cast the others likewise.
        gathered = (each for each in original.parameters() if holds_plain_values(each) and not _is_shard(each))
        self._gathered_dtype = next((each.dtype for each in gathered), None)
        self._modules: dict[Module, Module] = {}
        self.parameters: dict[str, Parameter] = {}  # by their names in the original
        self.model = self._module(original)

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *error: object) -> None:
        """The engine's objects and the modules refer to each other, and would keep their memory until a collection."""
        for module in self._modules.values():
            vars(module).clear()
        self.parameters.clear()

    def _module(self, original: Module) -> Module:
        original = checkpointed(original) or original
        if original in self._modules:
            return self._modules[original]
        kind: Any = next(kind for kind in type(original).__mro__ if not kind.__module__.startswith(WRAPPING_PACKAGES))
        module = self._modules[original] = object.__new__(kind)
        Module.__init__(module)
        for name, value in vars(original).items():
            if name not in _BLANK and not _belongs_to_original(kind, name, value):
                vars(module)[name] = self._setting(name, value)
        modules, parameters, buffers = members(original)
        if original in self._layers:
            modules = {str(index): layer for index, layer in enumerate(self._layers[original])}
        own: Any = members(module)
        for name, child in modules.items():
            own[0][name] = None if child is None or child in self._left_out else self._module(child)
        own[1].update((name, None if each is None else self._parameter(each)) for name, each in parameters.items())
        own[2].update((name, None if each is None else self._values(each).clone()) for name, each in buffers.items())
        return module

    def _setting(self, name: str, value: object) -> object:
        if isinstance(value, float) and (name == "p" or "drop" in name):
            return 0.0
        return torch.float32 if self._widened and isinstance(value, torch.dtype) and value in _NARROW else value

    def _parameter(self, original: Any) -> Parameter:
        if hasattr(original, "quant_state") and self._widened:
            widened = copy.copy(original)  # bitsandbytes would unpack it to the 16-bit type that it was loaded in
            widened.quant_state = copy.copy(original.quant_state)
            widened.quant_state.dtype = torch.float32
            return widened
        if not holds_plain_values(original):
            return original
        name = self._names[id(original)]
        if name not in self.parameters:
            # Gathering a sharded weight would need every rank. A new adapter's zeros would hide its other half.
            absent = _is_shard(original) or original.is_meta
            if absent or (original.requires_grad and original.dim() > 1 and not original.any()):
                dtype = self._gathered_dtype if _is_shard(original) else None
                values = _made_up(name, original, self._device).to(dtype)
            else:
                values = original.detach()
            self.parameters[name] = Parameter(self._values(values), original.requires_grad and name not in self._fixed)
        return self.parameters[name]

    def _values(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, torch.float32 if self._widened and tensor.dtype in _NARROW else tensor.dtype)


def holds_plain_values(parameter: torch.Tensor) -> bool:
    """A replica has parameters of its own for these. It shares the quantised ones with the original."""
    return parameter.is_floating_point() and not hasattr(parameter, "quant_state")


def _is_shard(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "device_mesh")


def layers_in(layer_list: Module) -> list[Module]:
    """Iterating over a list with LayerDrop would skip some, and draw random numbers."""
    return list(children(layer_list).values())


def _belongs_to_original(kind: type, name: str, value: object) -> bool:
    """Methods that were set on the module are bound to it, and so is whatever lsaccel keeps there."""
    is_method = callable(value) and (callable(getattr(kind, name, None)) or "forward" in name)
    return is_method or name.startswith(("_lsaccel", "_compiled")) or name == "parameter_groups"


def _made_up(name: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(like.shape, generator=generator, device=device, dtype=like.dtype)
    if like.dim() > 1:
        return noise.mul_(0.5 * like.shape[1:].numel() ** -0.5)
    return noise.mul_(0.1).add_(0 if name.endswith("bias") else 1)
