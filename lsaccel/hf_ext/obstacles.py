"""What keeps a model off the engine. The engine runs a description, so it would skip any code that is not stock's."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lsaccel.blocks.model import Model
from lsaccel.engine import torch_private
from lsaccel.engine.checks.obstacle import Obstacle, ObstacleLog
from lsaccel.engine.checks.provenance import change_in, change_in_function
from lsaccel.engine.checks.snapshot import alteration, is_sharded
from lsaccel.engine.params.layout import parameter_groups
from lsaccel.hf_ext import wrapping
from lsaccel.hf_ext.families import NAMES, family_of
from lsaccel.hf_ext.families.family import ACTIVATIONS, Family
from lsaccel.hf_ext.methods import has_stock_method, method_obstacle
from lsaccel.hf_ext.sharding import built_class, first_unreachable, is_sharding_hook

HookTable = Mapping[int, object]  # PyTorch's own, so that it goes on showing the hooks that come and go

_PLAIN_MODULES = (torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList)
_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Transformers leaves these hooks behind. They do nothing for a call that the engine takes.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")


def obstacle_log() -> ObstacleLog:
    return ObstacleLog("transformers'")


def model_obstacle(model: torch.nn.Module) -> str | None:
    """The reason why the engine can run none of the model's stacks, or None if it can run one."""
    model = wrapping.base_of(model)
    if (reason := wrapping.method_obstacle(model)) is not None:
        return reason
    if (family := family_of(model)) is None:
        return f"{type(model).__name__} is not among the sequence-to-sequence models that it knows ({NAMES})"
    parameters = [each for each in model.parameters() if not wrapping.is_four_bit_weight(each)]
    quantised = getattr(model, "is_quantized", False) and not any(map(wrapping.is_four_bit, model.modules()))
    kinds = (torch.nn.Parameter, DTensor) if is_sharded(model) else (torch.nn.Parameter,)
    if quantised or any(type(parameter) not in kinds for parameter in parameters):
        return "its weights are split by another means than FSDP2, or quantised other than to bitsandbytes' 4 bits"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights lie on several devices"
    for dtype, device in {(parameter.dtype, parameter.device) for parameter in parameters}:
        usable = dtype in _FLOAT_TYPES or (dtype == torch.float64 and device.type == "cpu")
        if device.type not in ("cuda", "cpu", "meta") or not usable:
            return f"its weights are {dtype} on {device.type}"
    blocked = stack_obstacles(model, family)
    if (
        len(blocked) < len(family.stacks(model))
        and not is_sharded(model)
        and all(_is_stocks(each, family) for each in blocked)
    ):
        return None
    return next(iter(blocked.values()), None)


def stack_obstacles(model: torch.nn.Module, family: Family) -> dict[torch.nn.Module, str]:
    return {stack: reason for stack in family.stacks(model) if (reason := _stack_obstacle(model, family, stack))}


def _is_stocks(stack: torch.nn.Module, family: Family) -> bool:
    """Whatever its layers do, the other stack can then count on its tables and its output."""
    known = type(stack).__module__ in family.stock_files
    return known and not any(_module_obstacle(child, family) for child in stack.children())


def head_obstacle(model: PreTrainedModel, family: Family) -> str | None:
    """As `model_obstacle`, for what lies around the stacks: the model's own `forward`, and its projection."""
    if reason := method_obstacle(model, "forward", family.model_class):
        return reason
    for wrapper in family.wrappers(model):
        if reason := _module_obstacle(wrapper, family):
            return f"its {type(wrapper).__name__} {reason}"
    around = *family.wrappers(model), *family.stacks(model), *family.head(model).modules()
    return first_unreachable(around, [family.head(model)]) or projection_obstacle(model)


def projection_obstacle(model: PreTrainedModel) -> str | None:
    family = family_of(model)
    assert family is not None
    base = wrapping.unwrap(head := family.head(model)).base
    if built_class(base) is not torch.nn.Linear and not wrapping.is_four_bit(base):
        return f"lm_head is a {type(base).__name__}"
    if base.bias is not None and hasattr(model, "final_logits_bias"):
        return "lm_head has a bias besides final_logits_bias"
    parts = wrapping.own_parts(head.modules())
    reasons = (_module_obstacle(module, family) for module in head.modules() if module not in parts)
    return next((f"lm_head {reason}" for reason in reasons if reason), None)


def described_modules(model: torch.nn.Module, family: Family, stack: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """The stack and all in it that the engine stands in for, by name."""
    return dict(stack.named_modules(memo=set(family.called_modules(model))))


def attention_implementation(model: PreTrainedModel) -> str:
    return model.config._attn_implementation


def first_hook(tables: list[HookTable]) -> str | None:
    """The name of a hook that the engine would skip, or of the function inside it if it is a partial."""
    hooks = (getattr(hook, "func", hook) for table in filter(None, tables) for hook in table.values())
    names = (getattr(hook, "__name__", type(hook).__name__) for hook in hooks if not is_sharding_hook(hook))
    return next((name for name in names if name not in _IDLE_HOOKS), None)


def hook_tables(modules: list[torch.nn.Module]) -> list[HookTable]:
    own = [table for module in modules for table in torch_private.module_hooks(module)]
    return own + torch_private.global_module_hooks()


def _stack_obstacle(model: torch.nn.Module, family: Family, stack: PreTrainedModel) -> str | None:
    if built_class(stack).__module__ not in family.stock_files:
        return f"it has a {type(stack).__name__} in place of stock's encoder or decoder"
    if not has_stock_method(stack, "forward", type(stack)):
        return "the forward method of its encoder or decoder was replaced, as a device_map does"
    if reason := change_in("transformers", stack, built_class(stack), ["forward"], rehearsed=True):
        return reason
    modules = described_modules(model, family, stack)
    exempt, layers = {stack, *wrapping.own_parts(modules.values())}, family.layers(stack)
    if is_sharded(model):
        exempt.update(layer for layer in layers if torch_private.checkpointed(layer))
        if reason := first_unreachable(modules.values(), (stack, *stack.children(), *layers)):
            return reason
    for name, module in modules.items():
        if module not in exempt and (reason := _module_obstacle(module, family, name)):
            return f"its {name} {reason}"
        if isinstance(module, torch.nn.Embedding) and (module.max_norm or module.scale_grad_by_freq or module.sparse):
            return f"its {name} has max_norm, scale_grad_by_freq or sparse set"
        if getattr(module, "gradient_checkpointing", False) and _offloads(module):
            return "its gradient checkpointing offloads activations"
    if not layers:
        return "its encoder or decoder has no layers"
    implementation = attention_implementation(stack)
    for function in (table.get(implementation) for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)):
        if function is not None and (reason := change_in_function("transformers", function, rehearsed=True)):
            return f"its attention, {implementation}, is not transformers' own: {reason}"
    if getattr(stack.config, "is_causal", None) is not None:
        return "its configuration sets is_causal"
    return family.obstacle(stack) or _description_obstacle(family, stack)


def _description_obstacle(family: Family, stack: PreTrainedModel) -> str | None:
    """Modules that are each fine may still not join into one product."""
    try:
        if any(map(wrapping.is_four_bit, stack.modules())):
            parameter_groups(lambda bind: Model(None, family.describe_stack(stack, bind)))
    except Obstacle as obstacle:
        return str(obstacle)
    return None


def _module_obstacle(module: torch.nn.Module, family: Family, path: str = "") -> str | None:
    kind = built_class(module)
    if wrapping.is_known(module):
        return wrapping.layer_obstacle(path, module) or alteration(module, kind.__module__.partition(".")[0])
    if kind.__module__ not in family.stock_files and kind not in (*_PLAIN_MODULES, *family.torch_modules, *ACTIVATIONS):
        return f"is a {kind.__name__}, and the engine has only stock's modules"
    return alteration(module, "transformers")


def _offloads(module: torch.nn.Module) -> bool:
    function = getattr(getattr(module, "_gradient_checkpointing_func", None), "func", None)
    return function is not None and function.__name__ != "checkpoint"
