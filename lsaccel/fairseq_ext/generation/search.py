"""Hands `SequenceGenerator`'s beam search and sampling to the engine. Other searches stay in fairseq's own loop."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fairseq import search as searches
from fairseq.models.speech_to_text.s2t_transformer import TransformerDecoderScriptable
from fairseq.models.transformer import TransformerEncoderBase
from fairseq.sequence_generator import EnsembleModel, SequenceGenerator

from lsaccel.engine.decoding import Found, Rules, Sampling
from lsaccel.errors import UserError
from lsaccel.fairseq_ext.classes import altered, changed, patched, patched_class
from lsaccel.fairseq_ext.length_cap import Capped, CappedSampling, PerSentenceCap
from lsaccel.fairseq_ext.model.decoder import FusedDecoder
from lsaccel.fairseq_ext.model.decoding import Decoding
from lsaccel.fairseq_ext.model.obstacles import projection_obstacle, softmax_obstacle
from lsaccel.ops.decoding.beams import MOST_BEAM

logger = logging.getLogger("lsaccel")

Hypotheses = list[list[dict[str, torch.Tensor]]]

_SEARCHES = (searches.BeamSearch, searches.Sampling, PerSentenceCap, CappedSampling)
_SOURCE_KEYS = ("src_tokens", "source", "features")
_ENSEMBLE_METHODS = ("forward_decoder", "reorder_encoder_out", "reorder_incremental_state")


def wrap_generate(stock_generate: Callable[..., Hypotheses]) -> Callable[..., Hypotheses]:
    def _generate(
        generator: Any,
        sample: dict[str, Any],
        prefix_tokens: torch.Tensor | None = None,
        constraints: torch.Tensor | None = None,
        bos_token: int | None = None,
    ) -> Hypotheses:
        # A patch that comes later wraps this function, and so runs.
        if patch := changed(generator, SequenceGenerator, [stock_generate]):
            _leave_to_fairseq(patch)
        found = None if patch or constraints is not None else search(generator, sample, prefix_tokens, bos_token)
        if found is None:
            return stock_generate(generator, sample, prefix_tokens, constraints, bos_token)
        return _hypotheses(found, generator, prefix_tokens)

    return _generate


def search(
    generator: Any,
    sample: dict[str, Any],
    prefix_tokens: torch.Tensor | None = None,
    bos_token: int | None = None,
    attention: bool = True,
) -> Found | None:
    """What `generator` would find, or None if only its own loop can tell."""
    net_input, models = sample["net_input"], list(generator.model.models)
    decoders = [getattr(model, "decoder", None) for model in models]
    source = next((net_input[key] for key in _SOURCE_KEYS if key in net_input), None)
    if source is None or not len(source) or not all(isinstance(decoder, FusedDecoder) for decoder in decoders):
        return None
    if reason := _generator_obstacle(generator) or next(filter(None, map(_model_obstacle, models)), None):
        return _leave_to_fairseq(reason)
    batch, longest = (
        len(source),
        min(int(generator.max_len_a * source.shape[1] + generator.max_len_b), generator.max_len - 1),
    )
    if generator.min_len > longest:
        raise UserError(
            f"--min-len is {generator.min_len}, but the length cap is {longest}. Lower it, or raise --max-len-b."
        )
    caps = np.full(batch, longest)
    if isinstance(generator.search, Capped):
        ids = source.cpu()
        caps = np.minimum(caps, generator.search.caps(((ids != generator.eos) & (ids != generator.pad)).sum(1)).numpy())
    decodings = [Decoding.of(decoder) for decoder in decoders]
    for decoding in decodings:
        decoding.cover(longest + 1)
    sources = _sources(generator.model.forward_encoder(net_input) or [], batch)
    if sources is None:
        return _leave_to_fairseq("the encoders do not all give one sequence, of the same length, for each sentence")
    prefixes = None if prefix_tokens is None else prefix_tokens[:, :longest].cpu().numpy()
    found = decodings[0].search(decoders)(
        _rules(generator),
        np.full(batch, generator.eos if bos_token is None else int(bos_token)),
        caps + 1,
        decodings[0].like(),
        *sources,
        prefixes=None if prefixes is None else np.where(prefixes == generator.pad, -1, prefixes),
        attention=attention and not isinstance(decoders[0], TransformerDecoderScriptable),
    )
    if not found.host_lengths[:, 0].all():
        raise UserError(
            "The model gives no finite score for a sentence. Either its weights hold NaN, as after training has "
            "diverged, or its activations overflow in fp16: use an earlier checkpoint, or --bf16 or fp32."
        )
    return found


def _rules(generator: Any) -> Rules:
    suppressed, blocker = getattr(generator, "token_indices_to_suppress", None), generator.repeat_ngram_blocker
    return Rules(
        generator.beam_size,
        generator.eos,
        length_penalty=generator.len_penalty if generator.normalize_scores else 0.0,
        min_tokens=generator.min_len,
        last_token=generator.eos,
        no_repeat_ngram=0 if blocker is None else blocker.no_repeat_ngram_size,
        banned=tuple((token,) for token in (generator.pad, *([] if suppressed is None else suppressed.tolist()))),
        temperature=generator.temperature,
        penalised=(generator.unk, generator.unk_penalty),
        sampling=_sampling(generator.search),
    )


def _sampling(search: Any) -> Sampling | None:
    if not isinstance(search, searches.Sampling):
        return None
    # fairseq ignores top-k when it has top-p.
    return Sampling(top_p=search.sampling_topp) if search.sampling_topp > 0 else Sampling(max(search.sampling_topk, 0))


def _sources(outputs: list[Any], batch: int) -> tuple[list[torch.Tensor], np.ndarray | None] | None:
    """Each encoder's `[batch, length, width]` output, and the mask that they share."""
    if not all(isinstance(output, dict) and output.get("encoder_out") for output in outputs):
        return None
    memories, masks = [output["encoder_out"][0].transpose(0, 1) for output in outputs], []
    for memory, output in zip(memories, outputs, strict=True):
        padding = next(iter(output.get("encoder_padding_mask", ())), None)
        masks.append(np.ones(memory.shape[:2], bool) if padding is None else padding.cpu().numpy() == 0)
        if len(memory) != batch or masks[-1].shape != memory.shape[:2] or not np.array_equal(masks[0], masks[-1]):
            return None
    return memories, next(iter(masks), None)


def _hypotheses(found: Found, generator: Any, prefix_tokens: torch.Tensor | None) -> Hypotheses:
    present = found.host_lengths > 0
    lengths, nothing = found.host_lengths[present].tolist(), torch.empty(0)
    attention = found.packed_attention
    columns = zip(
        found.packed_tokens.split_with_sizes(lengths),
        found.packed_scores.unbind(),
        [nothing] * len(lengths) if attention is None else attention.float().t().split_with_sizes(lengths, dim=1),
        found.packed_token_scores.split_with_sizes(lengths),
        strict=True,
    )
    flat = (
        {"tokens": tokens, "score": score, "attention": weights, "alignment": nothing, "positional_scores": by_token}
        for tokens, score, weights, by_token in columns
    )
    hypotheses = [list(itertools.islice(flat, count)) for count in present.sum(axis=1).tolist()]
    # A prefix that reaches its sentence's end leaves one hypothesis, with which fairseq fills the beam.
    forced = 0 if prefix_tokens is None else prefix_tokens.shape[1]
    for own in hypotheses:
        if len(own) == 1 and len(own[0]["tokens"]) <= forced:
            own += [{key: value.clone() for key, value in own[0].items()} for _ in range(generator.beam_size - 1)]
    return hypotheses


def _generator_obstacle(generator: Any) -> str | None:
    blocker = generator.repeat_ngram_blocker
    if type(generator.search) not in _SEARCHES:
        return f"the search is {type(generator.search).__name__}"
    if generator.lm_model is not None or generator.match_source_len:
        return "--lm-path or --match-source-len is given"
    if blocker is not None and blocker.no_repeat_ngram_size == 1:
        return "--no-repeat-ngram-size is 1"
    # With too few tokens that do not end a sentence, fairseq goes on with hypotheses that have ended.
    if generator.beam_size > MOST_BEAM or (generator.beam_size >= generator.vocab_size - 1 and not generator.min_len):
        return f"the beam is {generator.beam_size}"
    return (
        altered(generator.search, ["step"], *_SEARCHES)
        or patched_class(type(generator.search))
        or patched(TransformerEncoderBase, ["reorder_encoder_out"])
        or (None if blocker is None else patched_class(type(blocker)))
        or altered(generator.model, _ENSEMBLE_METHODS, EnsembleModel)
    )


def _model_obstacle(model: Any) -> str | None:
    decoder = model.decoder
    return (
        decoder.decoding_obstacle()
        or projection_obstacle(decoder)
        or altered(decoder, ["forward"], FusedDecoder, TransformerDecoderScriptable)
        or softmax_obstacle(model)
    )


@functools.cache
def _leave_to_fairseq(reason: str) -> None:
    logger.info("fairseq's own loop runs this search, which is several times slower than lsaccel's: %s", reason)
