"""What peft and bitsandbytes put around a model and its modules, and which of it the engine can run.

Neither library need be installed, so their classes are known by name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.provenance import change_in_function
from lsaccel.engine.checks.snapshot import has_own_hooks
from lsaccel.engine.torch_private import address

# With LoRA, these pass every call on to the model inside them.
_PASSING_ON = ("peft.PeftModel", "peft.PeftModelForSeq2SeqLM", "peft.LoraModel")
_LORA = ("peft.Linear", "peft.Linear4bit", "peft.Embedding")
_COPIES, _TOKEN_WRAPPER, _TOKENS = (
    "peft.ModulesToSaveWrapper",
    "peft.TrainableTokensWrapper",
    "peft.TrainableTokensLayer",
)
_FOUR_BIT, _FOUR_BIT_WEIGHT = "bitsandbytes.Linear4bit", "bitsandbytes.Params4bit"
_CONTAINERS = ("torch.ModuleDict", "torch.ParameterDict", "peft.BufferDict")
_METHODS = ("LORA", "TRAINABLE_TOKENS")
_TABLE = "embed_tokens"  # the one look-up that can have an adapter


class Lora(NamedTuple):
    down: torch.Tensor
    up: torch.Tensor
    scale: float
    dropout: float


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    rows: torch.Tensor


class Unwrapped(NamedTuple):
    """What a module computes at present: that of `base`, with its adapters."""

    base: Any
    loras: tuple[Lora, ...] = ()
    tokens: tuple[Tokens, ...] = ()


def base_of(model: Any) -> Any:
    """The transformers model inside peft's, or else `model` itself."""
    wrappers: Any = wrappers_of(model)
    return wrappers[-1].model if wrappers else model


def wrappers_of(model: Any) -> list[torch.nn.Module]:
    """Peft's modules around a transformers model, from the outside in."""
    if _kind(model) not in _PASSING_ON or _foreign_method(model):
        return []
    return [model] if _kind(model) == "peft.LoraModel" else [model, model.base_model]


def check_wrappers(model: torch.nn.Module, inputs: Collection[str]) -> None:
    """For a caller that would go straight to `base_of(model)`."""
    for wrapper in wrappers_of(model):
        patch = vars(wrapper).get("_original_forward", vars(wrapper).get("forward"))  # the first is Accelerate's
        stock = patch is None or getattr(patch, "__func__", None) is type(wrapper).forward
        if has_own_hooks(wrapper) or not stock or change_in_function("peft", type(wrapper).forward):
            raise Obstacle(f"its {type(wrapper).__name__} has a hook or a patched forward method")
        if "adapter_names" in inputs:
            raise Obstacle("it is given adapter_names")


def unwrap(module: Any) -> Unwrapped:
    kind = _kind(module)
    if kind == _TOKEN_WRAPPER:
        return unwrap(module.token_adapter)
    if kind == _COPIES:
        active = () if module.disable_adapters else module.active_adapters
        return unwrap(module.modules_to_save[active[0]] if active else module.original_module)
    if kind != _TOKENS and kind not in _LORA:
        return Unwrapped(module)
    inner, names = unwrap(module.base_layer), _active(module)
    if kind == _TOKENS:
        tokens = (Tokens(tuple(module.token_indices[name]), module.trainable_tokens_delta[name]) for name in names)
        return inner._replace(tokens=(*inner.tokens, *tokens))
    return inner._replace(loras=(*inner.loras, *(_lora(module, name) for name in names)))


def is_four_bit(module: object) -> bool:
    return _kind(module) == _FOUR_BIT


def is_known(module: torch.nn.Module) -> bool:
    return _kind(module) in (*_LORA, _COPIES, _TOKEN_WRAPPER, _TOKENS, _FOUR_BIT)


def is_four_bit_weight(parameter: torch.Tensor) -> bool:
    return _kind(parameter) == _FOUR_BIT_WEIGHT


def own_parts(modules: Iterable[Any]) -> set[torch.nn.Module]:
    """The containers and dropouts of peft's layers among `modules`. Anywhere else the engine would not run such."""
    parts: set[torch.nn.Module] = set()
    for module in filter(is_known, modules):
        parts.update(child for child in module.children() if _kind(child) in _CONTAINERS)
        dropouts = module.lora_dropout.values() if _kind(module) in _LORA else ()
        parts.update(each for each in dropouts if type(each) in (torch.nn.Dropout, torch.nn.Identity))
    return parts


def method_obstacle(model: torch.nn.Module) -> str | None:
    if (method := _foreign_method(model)) is not None:
        return f"it has a PEFT adapter of type {method}, and the engine has only LoRA"
    # Weights that are sharded, or not yet loaded, have no address to compare.
    whole = [each for each in model.parameters() if type(each) is torch.nn.Parameter and not each.is_meta]
    places = [(address(each), each.storage_offset()) for each in whole if each.requires_grad]
    if hasattr(model, "peft_config") and len(set(places)) < len(places):
        return "two of its adapters share their memory, as under ensure_weight_tying"
    return None


def layer_obstacle(name: str, module: Any) -> str | None:
    """Follows the name of a module that `is_known`. `name` is its path in its stack, and empty in the head."""
    kind = _kind(module)
    if kind == _FOUR_BIT:
        state = getattr(module.weight, "quant_state", None)
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return "is not quantised yet, or was repacked for inference on a CPU"
        return None
    if kind in (_COPIES, _TOKEN_WRAPPER):
        lacks = kind == _COPIES and any(each not in module.modules_to_save for each in module.active_adapters)
        return "has no copy for the active adapter" if lacks and not module.disable_adapters else None
    if module.disable_adapters and module.merged:
        return "is merged and disabled, so peft must first unmerge it"
    base, loras, tokens = unwrap(module)
    if (tokens or (loras and isinstance(base, torch.nn.Embedding))) and name and _TABLE not in name.split("."):
        return "has an adapter that only a table of tokens can have"
    if kind == _TOKENS:
        ids = [token for each in tokens for token in each.ids]
        plain = not loras and not is_four_bit(base) and not base.weight.requires_grad and len(set(ids)) == len(ids)
        return None if plain else "has new tokens that overlap, or that lie over LoRA, trained or 4-bit weights"
    for adapter in _active(module):
        if adapter in module.lora_variant:
            return f"has {type(module.lora_variant[adapter]).__name__}, and the engine has only plain LoRA"
        if module.lora_bias[adapter]:
            return "has lora_bias"
    return None


def _kind(thing: object) -> str:
    """The class's library and name. Peft's other methods have classes of LoRA's names, in folders of their own."""
    path = type(thing).__module__
    foreign = path.startswith("peft.tuners.") and path.split(".")[2] not in ("lora", "trainable_tokens", "_buffer_dict")
    return f"{path if foreign else path.partition('.')[0]}.{type(thing).__name__}"


def _foreign_method(model: Any) -> str | None:
    methods = (config.peft_type.value for config in getattr(model, "peft_config", {}).values())
    return next((method for method in methods if method not in _METHODS), None)


def _active(layer: Any) -> list[str]:
    """The names of the adapters that the layer adds to its base's output."""
    if layer.disable_adapters or layer.merged:
        return []
    tables = [layer.trainable_tokens_delta] if _kind(layer) == _TOKENS else [layer.lora_A, layer.lora_embedding_A]
    return [name for name in layer.active_adapters if any(name in table for table in tables)]


def _lora(layer: Any, name: str) -> Lora:
    scale = float(layer.scaling[name])
    if name in layer.lora_embedding_A:
        return Lora(layer.lora_embedding_A[name], layer.lora_embedding_B[name], scale, 0.0)
    return Lora(
        layer.lora_A[name].weight, layer.lora_B[name].weight, scale, getattr(layer.lora_dropout[name], "p", 0.0)
    )
