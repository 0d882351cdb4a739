"""The `forward` methods that a converted model's encoder and decoder get."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.utils import ModelOutput

from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.checks import provenance
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.run.layer_graphs import LayerGraphs
from lsaccel.engine.torch_private import active_data_parallel_group
from lsaccel.hf_ext.families.family import Source
from lsaccel.hf_ext.inputs import (
    draw_kept_layers,
    pack_source,
    read_ids,
    read_mask,
    read_source,
    refuse_other_arguments,
    rows_for,
)
from lsaccel.hf_ext.lending import lent
from lsaccel.hf_ext.methods import is_replaced, method_for
from lsaccel.hf_ext.rehearsing import rehearse
from lsaccel.hf_ext.runner import Runner, runner_for
from lsaccel.hf_ext.sharding import run_sharded_stack
from lsaccel.hf_ext.stepping import CACHE_NAMES, SteppedCache

_ARGUMENTS = (
    *("input_ids", "attention_mask", "encoder_hidden_states", "encoder_attention_mask"),
    *("use_cache", "return_dict", "num_items_in_batch", "labels"),
)
_INSPECTIONS = ("output_attentions", "output_hidden_states")


@torch.compiler.disable
def stack_forward(model: PreTrainedModel, stack: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
    runner, arguments = runner_for(model), named_arguments(type(stack), args, kwargs)
    for cache in map(arguments.get, CACHE_NAMES):
        if isinstance(cache, SteppedCache):
            return cache.forward(arguments)
    rehearse_before_training(runner)
    if stack is runner.family.encoder(model) or not _wants_cache(stack, arguments):
        try:
            output = fused_forward(runner, stack, arguments)
        except Obstacle as reason:
            runner.warn_once("this model's layers", reason)
        else:
            return output.to_tuple() if arguments.get("return_dict", stack.config.return_dict) is False else output
    return type(stack).forward(stack, *args, **kwargs)


@contextlib.contextmanager
def lent_stacks(model: PreTrainedModel) -> Iterator[None]:
    """Puts the model's stacks on the engine for a while, unless they are on it already."""
    with contextlib.ExitStack() as loans:
        for stack in runner_for(model).family.stacks(model):
            if not is_replaced(stack, "forward"):
                loans.enter_context(lent(stack, "forward", method_for(stack, "forward", stack_forward, model)))
        yield


def rehearse_before_training(runner: Runner) -> None:
    """Ranks decide together only inside DistributedDataParallel. Elsewhere the others may never come here.

    Code of no known release is rehearsed before inference too, since nothing else vouches for it.
    """
    if runner.model.training and torch.is_grad_enabled():
        rehearse(runner, fused_forward, None, active_data_parallel_group())
    elif provenance.unknown_code:
        rehearse(runner, fused_forward, None)


def named_arguments(module_class: type, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, object]:
    return dict(zip(_parameter_names(module_class), args, strict=False)) | dict(kwargs)


def inspection_defaults(module: PreTrainedModel) -> dict[str, object]:
    """A configuration can ask for outputs, as a call can."""
    return {name: getattr(module.config, name, None) for name in _INSPECTIONS}


@functools.cache
def _parameter_names(module_class: type[torch.nn.Module]) -> list[str]:
    return list(inspect.signature(module_class.forward).parameters)[1:]


def _wants_cache(decoder: PreTrainedModel, arguments: Mapping[str, object]) -> bool:
    """Stock's decoder takes such calls, as it must for stock's search. A configuration's default is for inference."""
    use_cache = arguments.get("use_cache")
    if use_cache is None:
        use_cache = decoder.config.use_cache and not decoder.training
    return bool(use_cache) or any(arguments.get(name) is not None for name in CACHE_NAMES)


def fused_forward(runner: Runner, stack: PreTrainedModel, arguments: Mapping[str, object]) -> ModelOutput:
    is_encoder = stack is runner.family.encoder(runner.model)
    known = (*_ARGUMENTS, *runner.family.source_names) if is_encoder else _ARGUMENTS
    refuse_other_arguments(inspection_defaults(stack) | dict(arguments), known)
    if is_encoder:
        runner.check_stacks(stack)
        given = read_source(runner.model, runner.family, arguments)
        # Nothing attends to the source's padding, so training leaves it out. Everywhere else it gets stock's values.
        packing = pack_source(given) if stack.training else Packing.padded(given.real)
        assert packing is not None
        return BaseModelOutput(last_hidden_state=packing.unpack(run_stack(runner, stack, given.values, packing)))
    ids = read_ids(arguments.get("input_ids"))
    packing = Packing.padded(read_mask(arguments.get("attention_mask"), ids.shape))
    assert packing is not None
    memory = arguments.get("encoder_hidden_states")
    if not isinstance(memory, torch.Tensor) or memory.dim() != 3 or len(memory) != len(ids):
        raise Obstacle("its decoder is not given the encoder's output for each sentence")
    source = Packing.packed(read_mask(arguments.get("encoder_attention_mask"), memory.shape[:2]))
    features = run_stack(runner, stack, ids, packing, source.pack(memory), source)
    return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=packing.unpack(features))


def encode(runner: Runner, source: Source, packing: Packing) -> torch.Tensor:
    """What the decoder attends to, at the packing's rows."""
    encoder = runner.family.encoder(runner.model)
    return packing.pack(source.values) if encoder is None else run_stack(runner, encoder, source.values, packing)


def run_stack(
    runner: Runner,
    stack: PreTrainedModel,
    values: np.ndarray | torch.Tensor,
    packing: Packing,
    memory: torch.Tensor | None = None,
    source: Packing | None = None,
) -> torch.Tensor:
    """The stack's output at the packing's rows. A decoder attends to the `source`'s rows of `memory`."""
    family = runner.family
    rows = rows_for(family, stack, packing, values)  # first, since it may lengthen a table of the model
    stage, kept, drops = runner.stage(stack), draw_kept_layers(family, stack), stack.training and runner.has_dropout
    if isinstance(stage, LayerGraphs):
        return run_sharded_stack(family, runner.model, stack, stage, rows, packing, memory, source, kept, drops)
    causal = memory is not None
    return stage(rows, packing, stack.device, causal=causal, drops=drops, memory=memory, source=source, kept=kept)[0]
