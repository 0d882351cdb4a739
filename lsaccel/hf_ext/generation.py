"""The `generate` method of a converted model: transformers settles the configuration, and the engine searches."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel, generation
from transformers.modeling_outputs import BaseModelOutput

from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.decoding import Rules, Stop
from lsaccel.hf_ext.inputs import NotFusedError, read_ids, read_mask, refuse_other_arguments
from lsaccel.hf_ext.methods import has_stock_method
from lsaccel.hf_ext.runner import Runner, runner_for
from lsaccel.hf_ext.stacks import run_stack

_STOCK_ONLY = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model"),
    *("streamer", "custom_generate", "encoder_outputs", "inputs_embeds", "cache_implementation"),
)
_SEARCH_METHODS = ("prepare_inputs_for_generation", "_sample", "_beam_search")
_MODEL_ARGUMENTS = ("attention_mask", "encoder_outputs", "labels", "use_cache")
_EMPTY_CACHES = ("cache", "past_key_values")  # which `generate` makes for its own search
# What the engine's rules cover. Any other setting shows as a processor or a criterion of another class.
_COVERED = (
    generation.NoRepeatNGramLogitsProcessor,
    generation.NoBadWordsLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.ForcedBOSTokenLogitsProcessor,
    generation.ForcedEOSTokenLogitsProcessor,
    generation.LogitNormalization,
    generation.MaxLengthCriteria,
    generation.EosTokenCriteria,
)
_MODES = (generation.GenerationMode.GREEDY_SEARCH, generation.GenerationMode.BEAM_SEARCH)
_STOPS = {True: Stop.ENOUGH, False: Stop.UNLIKELY, "never": Stop.IMPOSSIBLE}


def generate(model: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
    runner, stock = runner_for(model), functools.partial(type(model).generate, model, *args)
    try:
        if len(args) > 2:
            raise NotFusedError("it is given logits_processor")
        refuse_other_arguments({name: kwargs.get(name) for name in (*_STOCK_ONLY, *_EMPTY_CACHES)}, ())
        if model.training:
            raise NotFusedError("the model is in training mode, so it has dropout; call model.eval()")
        for name in _SEARCH_METHODS:
            if not has_stock_method(model, name, runner.family.model_class):
                raise NotFusedError(f"the model has a {name} method of its own")
        runner.check_whole_model()
        source = read_ids(args[0] if args else kwargs.get("inputs", kwargs.get("input_ids")))
        # With an encoder's output in hand, even an empty one, transformers leaves the encoder to `_search`.
        nothing = BaseModelOutput(last_hidden_state=torch.empty(len(source), 0, 0))
        search = functools.partial(_search, runner, source)
        return stock(**kwargs | {"custom_generate": search, "encoder_outputs": nothing})
    except NotFusedError as reason:
        runner.warn_once("this call of generate", reason)
    return stock(**kwargs)


def _search(
    runner: Runner,
    source: np.ndarray,
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    logits_processor: generation.LogitsProcessorList,
    stopping_criteria: generation.StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: object,
) -> torch.Tensor:
    """Stands in for transformers' decoding loops. Their inputs come with a copy of each sentence for every beam."""
    config, (encoder, decoder) = generation_config, runner.family.stacks(model)
    _check_covered(config, [*logits_processor, *stopping_criteria], model_kwargs)
    copies, mask = len(input_ids) // len(source), model_kwargs.get("attention_mask")
    real = read_mask(mask[::copies] if isinstance(mask, torch.Tensor) else mask, source.shape)
    prompts = read_ids(input_ids[::copies])
    rules, prefixes = _rules(config, prompts)
    runner.family.make_room(decoder, config.max_length)
    if config.max_length - 1 > runner.family.most_positions(decoder):
        raise NotFusedError("max_length is more than the model's positions")

    packing = Packing.packed(real)
    memory = packing.unpack(run_stack(runner, encoder, source, packing))
    found = runner.search()(rules, prompts[:, 0], config.max_length - 1, memory, [memory], real, prefixes)
    lengths = found.lengths[:, : config.num_return_sequences].cpu()
    if not lengths.all():
        raise NotFusedError("the rules leave a sentence too few hypotheses, or its scores are not numbers")
    tokens = found.tokens[:, : config.num_return_sequences, : int(lengths.max())].flatten(0, 1)
    token = runner.family.positionless_token(decoder)
    if token is not None and ((tokens == token).any() or (prompts == token).any()):
        raise NotFusedError("a sentence holds the padding token, which has no position")
    # Transformers' beam search fills with the end token where the padding token is 0.
    filler = config.pad_token_id
    if filler is None or (filler == 0 and rules.beam > 1):
        filler = rules.end
    first = input_ids[::copies, :1].repeat_interleave(config.num_return_sequences, dim=0)
    return torch.cat([first, tokens.masked_fill(tokens < 0, filler).to(first.device)], dim=1)


def _check_covered(config: GenerationConfig, steps: list[object], model_kwargs: Mapping[str, object]) -> None:
    if (mode := config.get_generation_mode()) not in _MODES:
        raise NotFusedError(f"it asks for {mode.value.replace('_', ' ')}, not greedy or beam search")
    if config.return_dict_in_generate:
        raise NotFusedError("it is given return_dict_in_generate")
    for step in steps:
        if type(step) not in _COVERED:
            raise NotFusedError(f"its settings need {type(step).__name__}")
    refuse_other_arguments(model_kwargs, (*_MODEL_ARGUMENTS, *_EMPTY_CACHES))


def _rules(config: GenerationConfig, prompts: np.ndarray) -> tuple[Rules, np.ndarray]:
    """With the tokens that are forced after the first."""
    end, last = _one_token(config, "eos_token_id"), _one_token(config, "forced_eos_token_id")
    if end is None:
        raise NotFusedError("it has no eos_token_id")
    prefixes = prompts[:, 1:]
    if not prefixes.size and config.forced_bos_token_id is not None:
        prefixes = np.full((len(prompts), 1), config.forced_bos_token_id)
    suppressed = [int(token) for token in config.suppress_tokens or ()]
    if (prefixes == end).any() or prefixes.shape[1] >= config.max_length - 1:
        raise NotFusedError("its forced first tokens reach the end of the sentence")
    if {config.forced_bos_token_id, last} & set(suppressed):
        raise NotFusedError("it both forces and suppresses a token")
    banned = [tuple(words) for words in config.bad_words_ids or () if list(words) != [end]]
    beams = config.num_beams
    rules = Rules(
        beams,
        end,
        stop=_STOPS[config.early_stopping] if beams > 1 else Stop.ENOUGH,
        length_penalty=float(config.length_penalty),
        min_tokens=max((config.min_length or 0) - 1, 0),
        last_token=last,
        free_forcing=True,
        prompt=prompts.shape[1] - 1,
        no_repeat_ngram=config.no_repeat_ngram_size or 0,
        banned=(*banned, *((token,) for token in suppressed)),
        renormalise=bool(config.renormalize_logits) and beams > 1,
    )
    return rules, prefixes


def _one_token(config: GenerationConfig, name: str) -> int | None:
    value = getattr(config, name)
    tokens = [] if value is None else torch.as_tensor(value).flatten().tolist()
    if len(tokens) > 1:
        raise NotFusedError(f"its {name} has several tokens")
    return tokens[0] if tokens else None
