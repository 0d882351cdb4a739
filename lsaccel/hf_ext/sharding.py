"""A model under FSDP2, which has a module's weights whole only while that module is being called.

The engine therefore runs one part at a time, each as the `forward` of the modules that own its weights. FSDP sees the
same calls in the same order as from stock's code, so ranks that take different paths still make the same collectives.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from lsaccel.blocks.model import Side
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.batch.tokens import Kept, Tokens
from lsaccel.engine.params.weights import Bind
from lsaccel.engine.run.layer_graphs import LayerGraphs
from lsaccel.engine.run.side_in_parts import SideInParts
from lsaccel.engine.torch_private import checkpointed
from lsaccel.hf_ext.families import family_of
from lsaccel.hf_ext.families.family import Family, Part
from lsaccel.hf_ext.lending import lent
from lsaccel.hf_ext.wrapping import base_of

Work = Callable[..., Any]

_NO_LAYERS = slice(0, 0)


def built_class(module: torch.nn.Module) -> type[torch.nn.Module]:
    """FSDP puts a class of its own in the place of a sharded module's."""
    return type(module).__bases__[1] if isinstance(module, FSDPModule) else type(module)


def is_sharding_hook(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def first_unreachable(modules: Iterable[torch.nn.Module], called: Iterable[torch.nn.Module]) -> str | None:
    """An obstacle if one of `modules` is sharded by itself, but is not among those that the engine calls."""
    reached = {each for module in called for each in (module, checkpointed(module))}
    apart = next((module for module in modules if isinstance(module, FSDPModule) and module not in reached), None)
    if apart is None:
        return None
    return f"a {built_class(apart).__name__} is sharded by itself; shard whole layers instead"


def in_whole_parts(prepare: Work, /, *objects: Any) -> Any:
    """Calls Accelerate's preparation for FSDP2, but keeps it from cutting up a layer or a tied table.

    mBART's defaults would shard attention apart from its layer. And Accelerate knows only of the tie between the
    input's table and the head, so FSDP would refuse the encoder's and the decoder's modules for the same table.
    """
    with contextlib.ExitStack() as loans:
        for model in (base_of(each) for each in objects if isinstance(each, torch.nn.Module)):
            if (family := family_of(model)) is None:
                continue
            layers = [layer for stack in family.stacks(model) for layer in family.layers(stack)]
            inner = {type(module).__name__ for layer in layers for module in layer.modules() if module is not layer}
            units = [name for name in model._no_split_modules or () if name not in inner]
            loans.enter_context(lent(model, "_no_split_modules", units))
            for name in ("get_input_embeddings", "get_output_embeddings") if _has_more_holders(model) else ():
                loans.enter_context(lent(model, name, lambda: None))
        return prepare(*objects)


def _has_more_holders(model: PreTrainedModel) -> bool:
    known = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {id(each) for module in filter(None, known) for each in module.parameters()}
    others = (module for module in model.modules() if module not in known)
    return any(id(each) in tables for module in others for each in module.parameters(recurse=False))


def run_sharded_stack(
    family: Family,
    model: PreTrainedModel,
    stack: PreTrainedModel,
    graphs: LayerGraphs,
    rows: Tokens | torch.Tensor,
    packing: Packing,
    memory: torch.Tensor | None,
    source: Packing | None,
    kept: Kept,
    drops: bool,
) -> torch.Tensor:
    layers = family.layers(stack)
    side = SideInParts(graphs, len(layers) + 2, packing, source, stack.device, drops)
    describe, final_norm = functools.partial(family.describe_stack, stack), family.final_norm(stack)
    if isinstance(rows, Tokens):
        others = (layers, final_norm, *family.called_modules(model))
        owners = [child for child in stack.children() if isinstance(child, FSDPModule) and child not in others]
        embed = functools.partial(describe, part=Part(True, _NO_LAYERS, False))
        rows = as_forward_of(owners, functools.partial(side.embed, 0, embed, rows))()
    shared: Sequence[torch.Tensor] = ()
    for index, layer in enumerate(layers):
        if kept is None or kept[index]:
            work = functools.partial(_run_layer, family, stack, side, index, layer)
            rows, *handed_on = as_forward_of([layer], work)(rows, memory, *shared)
            shared = shared or handed_on
    if final_norm is None:
        return rows
    finish = functools.partial(describe, part=Part(False, _NO_LAYERS, True))
    return as_forward_of([final_norm], lambda x: side.run(len(layers) + 1, finish, x))(rows)


def _run_layer(
    family: Family,
    stack: PreTrainedModel,
    side: SideInParts,
    index: int,
    module: torch.nn.Module,
    x: torch.Tensor,
    memory: torch.Tensor | None,
    *shared: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """The first layer also returns copies of the weights that later layers use, when its own are sharded again."""
    weights = family.shared_weights(stack)
    copies = dict(zip(map(id, weights), shared, strict=False))

    def describe(bind: Bind) -> Side:
        layer = family.describe_stack(stack, bind, Part(False, slice(index, index + 1), False))
        return layer._replace(stack=layer.stack._replace(recompute=False))  # the call around it checkpoints

    output = side.run(index + 1, describe, x, memory, copies, module)
    return output, *(weight.clone() for weight in weights if index == 0)


def as_forward_of(modules: Sequence[Any], work: Work) -> Work:
    """`work`, called through each module's hooks and activation checkpointing in the place of its `forward`."""
    for module in reversed(modules):
        if (inner := checkpointed(module)) is not None:
            work = functools.partial(module.checkpoint_fn, as_forward_of([inner], work))
        work = functools.partial(_call, module, work)
        if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing and module.training:
            work = functools.partial(module._gradient_checkpointing_func, work)
    return work


def _call(module: torch.nn.Module, work: Work, *tensors: torch.Tensor | None) -> Any:
    vars(module)["forward"] = work
    try:
        return torch.nn.Module.__call__(module, *tensors)
    finally:
        del vars(module)["forward"]
