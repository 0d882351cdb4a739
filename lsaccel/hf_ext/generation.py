"""The `generate` method of a converted model.

Transformers settles the configuration and calls the encoder. The engine then searches if its rules cover the call.
Otherwise transformers' own loop does, on the engine's decoder step where that can serve.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.generation import GenerationMode, LogitsProcessorList, StoppingCriteriaList

from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.provenance import change_in_class
from lsaccel.engine.checks.snapshot import CALL
from lsaccel.engine.params.weights import compute_dtype
from lsaccel.hf_ext.inputs import read_ids, refuse_other_arguments
from lsaccel.hf_ext.methods import method_obstacle
from lsaccel.hf_ext.runner import Runner, runner_for
from lsaccel.hf_ext.search_rules import rules_for
from lsaccel.hf_ext.stacks import lent_stacks, rehearse_before_training
from lsaccel.hf_ext.stepping import CACHE_NAMES, SteppedCache

# Transformers hands none of these to a search that stands in for its own.
_STOCK_ONLY = ("synced_gpus", "assistant_model", "streamer", "tokenizer", "custom_generate", "cache_implementation")
_OWN_STEPS = ("logits_processor", "stopping_criteria")
_CACHES = (EncoderDecoderCache, DynamicCache, DynamicLayer)
_LOOPS = {
    GenerationMode.GREEDY_SEARCH: "_sample",
    GenerationMode.SAMPLE: "_sample",
    GenerationMode.BEAM_SEARCH: "_beam_search",
    GenerationMode.BEAM_SAMPLE: "_beam_search",
}
_MODEL_ARGUMENTS = ("attention_mask", "encoder_outputs", "inputs_embeds", "labels", "use_cache", *CACHE_NAMES)


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> object:
    runner, stock = runner_for(model), functools.partial(type(model).generate, model, *args)
    try:
        if len(args) > 2:
            raise Obstacle("it is given logits_processor by position")
        refuse_other_arguments({name: kwargs.get(name) for name in (*_STOCK_ONLY, *CACHE_NAMES)}, ())
        if model.training:
            raise Obstacle("the model is in training mode, so it has dropout; call model.eval()")
        for name in ("prepare_inputs_for_generation", *_LOOPS.values()):
            if reason := method_obstacle(model, name, runner.family.model_class, kept=CALL):
                raise Obstacle(reason)
        if reason := next(filter(None, (change_in_class("transformers", kind) for kind in _CACHES)), None):
            raise Obstacle(reason)
        rehearse_before_training(runner)
        runner.check_whole_model()
        own_steps = next((name for name in _OWN_STEPS if kwargs.get(name)), None)
        returns_cache = runner.family.returns_cache(model, args[0] if args else kwargs.get(model.main_input_name))
        with runner.generating, lent_stacks(model):
            return stock(**kwargs | {"custom_generate": functools.partial(_decode, runner, own_steps, returns_cache)})
    except Obstacle as obstacle:
        runner.warn_once("this call of generate", obstacle)
    return stock(**kwargs)


def _decode(
    runner: Runner,
    own_steps: str | None,
    returns_cache: bool,
    /,
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> object:
    """Stands in for transformers' loops. Their inputs come with a copy of each sentence for every beam or sample."""
    config = generation_config
    if (mode := config.get_generation_mode()) not in _LOOPS:
        raise Obstacle(f"it asks for {mode.value.replace('_', ' ')}")
    try:
        if own_steps or config.return_dict_in_generate:
            raise Obstacle(f"it is given {own_steps or 'return_dict_in_generate'}")
        refuse_other_arguments(model_kwargs, _MODEL_ARGUMENTS)
        for step in (logits_processor, stopping_criteria, *logits_processor, *stopping_criteria):
            if change := change_in_class("transformers", type(step)):
                raise Obstacle(change)
        return _search(runner, input_ids, [*logits_processor, *stopping_criteria], config, model_kwargs)
    except Obstacle as reason:
        runner.warn_once("the search in this call of generate", reason)
    # The engine's cache cannot be handed to the caller.
    if not (returns_cache and config.return_dict_in_generate) and _can_step(runner, config, model_kwargs):
        model_kwargs |= {name: SteppedCache(runner.stepper(), name) for name in CACHE_NAMES if name in model_kwargs}
    return getattr(model, _LOOPS[mode])(input_ids, logits_processor, stopping_criteria, config, **model_kwargs)


def _can_step(runner: Runner, config: GenerationConfig, model_kwargs: Mapping[str, Any]) -> bool:
    given = {name for name, value in model_kwargs.items() if value is not None and value is not False}
    return (
        given <= {*_MODEL_ARGUMENTS, "decoder_attention_mask"}
        and not (config.output_attentions or config.output_hidden_states or config.cache_implementation)
        and runner.family.positionless_token(runner.family.decoder(runner.model)) is None
    )


def _search(
    runner: Runner,
    input_ids: torch.Tensor,
    steps: list[object],
    config: GenerationConfig,
    model_kwargs: Mapping[str, Any],
) -> torch.Tensor:
    model, family, decoder = runner.model, runner.family, runner.family.decoder(runner.model)
    beams, mask = config.num_beams, model_kwargs.get("attention_mask")
    returned = config.num_return_sequences if beams > 1 else 1  # each sample is a sentence of its own
    prompts = read_ids(input_ids[::beams])
    rules, prefixes = rules_for(config, steps, prompts, family.vocabulary(model))
    encoded = model_kwargs["encoder_outputs"][0][::beams]
    memory, real = family.attended(model, encoded, None if mask is None else mask[::beams])
    if len(memory) != len(prompts) or real.shape != memory.shape[:2] or not real.any(axis=1).all():
        raise Obstacle("its attention mask does not fit the encoder's output, or a sentence has no token")

    family.make_room(decoder, config.max_length)
    like = memory.new_empty(0, dtype=compute_dtype(memory))
    found = runner.search()(rules, prompts[:, 0], config.max_length - 1, like, [memory], real, prefixes)
    lengths = found.host_lengths[:, :returned]
    if not lengths.all():
        raise Obstacle("the rules leave a sentence too few hypotheses, or its scores are not numbers")
    tokens = found.tokens[:, :returned, : lengths.max()].flatten(0, 1)
    token = family.positionless_token(decoder)
    if token is not None and ((tokens == token).any() or (prompts == token).any()):
        raise Obstacle("a sentence holds the padding token, which has no position")
    # Transformers' beam search fills with the end token where the padding token is 0.
    filler = config.pad_token_id
    if filler is None or (filler == 0 and beams > 1):
        filler = rules.end
    first = input_ids[::beams, :1].repeat_interleave(returned, dim=0)
    return torch.cat([first, tokens.masked_fill(tokens < 0, filler).to(first.device)], dim=1)
