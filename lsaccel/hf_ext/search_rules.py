"""From the settings, processors and criteria of a call of `generate` to the rules of the engine's search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, generation

from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.decoding import Rules, Sampling, Stop

# What the rules cover. Any other setting shows as a processor or a criterion of another class.
_COVERED = (
    generation.NoRepeatNGramLogitsProcessor,
    generation.NoBadWordsLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
    generation.SuppressTokensAtBeginLogitsProcessor,
    generation.RepetitionPenaltyLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.ForcedBOSTokenLogitsProcessor,
    generation.ForcedEOSTokenLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.LogitNormalization,
    generation.MaxLengthCriteria,
    generation.EosTokenCriteria,
)
_STOPS = {True: Stop.ENOUGH, False: Stop.UNLIKELY, "never": Stop.IMPOSSIBLE}


def rules_for(
    config: GenerationConfig, steps: Sequence[Any], prompts: np.ndarray, vocabulary: int
) -> tuple[Rules, np.ndarray]:
    """Also returns the tokens that are forced after the first. `steps` are the processors and the criteria."""
    for step in steps:
        if type(step) not in _COVERED:
            raise Obstacle(f"its settings need {type(step).__name__}")
    beams = config.num_beams
    if config.do_sample and beams > 1:
        raise Obstacle("it samples under a beam")
    end, last = _one_token(config, "eos_token_id"), _one_token(config, "forced_eos_token_id")
    end = end if end is not None and 0 <= end < vocabulary else -1  # no sentence ends before the cap
    prefixes = prompts[:, 1:]
    if not prefixes.size and config.forced_bos_token_id is not None:
        prefixes = np.full((len(prompts), 1), config.forced_bos_token_id)
    if (prefixes == end).any() or prefixes.shape[1] >= config.max_length - 1:
        raise Obstacle("its forced first tokens reach the end of the sentence")
    suppressed, (special_step, suppressed_once) = _suppressed(steps, vocabulary)
    forced_there = last if special_step == config.max_length - 2 else None
    if {config.forced_bos_token_id, last} & set(suppressed) or forced_there in suppressed_once:
        raise Obstacle("it both forces and suppresses a token")
    banned = [tuple(words) for words in config.bad_words_ids or () if list(words) != [end]]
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
        renormalise=bool(config.do_sample or (config.renormalize_logits and beams > 1)),
        banned_once=(special_step, suppressed_once),
        repetition_penalty=config.repetition_penalty or 1.0,
    )
    if config.do_sample:
        sampling = Sampling(config.top_k or 0, 1.0 if config.top_p is None else config.top_p)
        rules = rules._replace(sampling=sampling, temperature=config.temperature or 1.0)
    return rules, prefixes


def _suppressed(steps: Sequence[Any], vocabulary: int) -> tuple[list[int], tuple[int, tuple[int, ...]]]:
    """Those at every step, and `Rules.banned_once`. Whisper's are only in the processors that it makes."""

    def known(tokens: torch.Tensor) -> tuple[int, ...]:
        return tuple(token for token in tokens.tolist() if 0 <= token < vocabulary)

    always: list[int] = []
    once: tuple[int, tuple[int, ...]] = -1, ()
    for step in steps:
        if isinstance(step, generation.SuppressTokensLogitsProcessor):
            always += known(step.suppress_tokens)
        elif isinstance(step, generation.SuppressTokensAtBeginLogitsProcessor):
            once = step.begin_index - 1, known(step.begin_suppress_tokens)
    return always, once


def _one_token(config: GenerationConfig, name: str) -> int | None:
    value = getattr(config, name)
    tokens = [] if value is None else torch.as_tensor(value).flatten().tolist()
    if len(tokens) > 1:
        raise Obstacle(f"its {name} has several tokens")
    return tokens[0] if tokens else None
