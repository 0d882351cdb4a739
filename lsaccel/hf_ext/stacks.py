"""The `forward` methods that a converted model's encoder and decoder get."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.utils import ModelOutput

from lsaccel.engine.batch.packing import Packing
from lsaccel.hf_ext.inputs import (
    NotFusedError,
    draw_kept_layers,
    read_ids,
    read_mask,
    refuse_other_arguments,
    tokens_for,
)
from lsaccel.hf_ext.runner import Runner, runner_for

_ARGUMENTS = (
    *("input_ids", "attention_mask", "encoder_hidden_states", "encoder_attention_mask"),
    *("use_cache", "return_dict", "num_items_in_batch"),
)
_INSPECTIONS = ("output_attentions", "output_hidden_states")


@torch.compiler.disable
def stack_forward(model: PreTrainedModel, stack: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
    runner, arguments = runner_for(model), named_arguments(type(stack), args, kwargs)
    is_encoder = stack is runner.family.stacks(model)[0]
    if is_encoder or not _wants_cache(stack, arguments):
        try:
            output = _forward(runner, stack, arguments, is_encoder)
        except NotFusedError as reason:
            runner.warn_once("this model's layers", reason)
        else:
            return output.to_tuple() if arguments.get("return_dict", stack.config.return_dict) is False else output
    return type(stack).forward(stack, *args, **kwargs)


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
    return bool(use_cache) or any(arguments.get(name) is not None for name in ("cache", "past_key_values"))


def _forward(runner: Runner, stack: PreTrainedModel, arguments: Mapping[str, object], is_encoder: bool) -> ModelOutput:
    refuse_other_arguments(inspection_defaults(stack) | dict(arguments), _ARGUMENTS)
    ids = read_ids(arguments.get("input_ids"))
    real = read_mask(arguments.get("attention_mask"), ids.shape)
    # Nothing attends to the source's padding, so training leaves it out. Everywhere else it gets stock's values.
    packing = Packing.packed(real) if is_encoder and stack.training else Packing.padded(real)
    assert packing is not None
    if is_encoder:
        return BaseModelOutput(last_hidden_state=packing.unpack(run_stack(runner, stack, ids, packing)))
    memory = arguments.get("encoder_hidden_states")
    if not isinstance(memory, torch.Tensor) or memory.dim() != 3 or len(memory) != len(ids):
        raise NotFusedError("its decoder is not given the encoder's output for each sentence")
    source = Packing.packed(read_mask(arguments.get("encoder_attention_mask"), memory.shape[:2]))
    features = run_stack(runner, stack, ids, packing, source.pack(memory), source)
    return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=packing.unpack(features))


def run_stack(
    runner: Runner,
    stack: PreTrainedModel,
    ids: np.ndarray,
    packing: Packing,
    memory: torch.Tensor | None = None,
    source: Packing | None = None,
) -> torch.Tensor:
    """The stack's output at the packing's rows. A decoder attends to the `source`'s rows of `memory`."""
    family = runner.family
    tokens = tokens_for(family, stack, packing, ids)  # first, since it may lengthen a table of the model
    output = runner.stage(stack)(
        tokens,
        packing,
        stack.embed_tokens.weight.device,
        causal=memory is not None,
        drops=stack.training,
        memory=memory,
        source=source,
        kept=draw_kept_layers(family, stack),
    )
    return output.features
