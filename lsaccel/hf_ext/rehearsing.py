"""The rehearsal of a transformers model: what its stock and its fused code each make of a few sentences."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from lsaccel.engine.checks import rehearsal
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.rehearsal import Sentences, Subject
from lsaccel.hf_ext.families.family import Family
from lsaccel.hf_ext.inputs import IGNORED
from lsaccel.hf_ext.runner import Runner

# Runs one stack on the engine: `stacks.fused_forward`.
StackForward = Callable[[Runner, PreTrainedModel, Mapping[str, object]], Any]

_FRAMES = 8  # of speech for each made-up token
_ONLY_FEATURES = {"output_attentions": False, "output_hidden_states": False}


def rehearse(runner: Runner, forward: StackForward, device: torch.device | None, group: Any = None) -> None:
    """Once for each model. After a disagreement on any rank of `group`, the runner refuses every call."""
    if not runner.is_rehearsed and rehearsal.is_wanted():
        with contextlib.suppress(Obstacle):  # nothing is fused so far
            runner.check_stacks(next(iter(runner.fused_stacks()), None))
            failure = rehearsal.rehearse(_subject(runner, forward), device or runner.model.device, "transformers'")
            runner.is_rehearsed, runner.failure = True, None if failure is None else str(failure)
    if group is not None and not runner.ranks_have_agreed:
        failure = rehearsal.agreed(runner.failure, group)
        runner.ranks_have_agreed, runner.failure = True, None if failure is None else str(failure)


def _subject(runner: Runner, forward: StackForward) -> Subject:
    model, family = runner.model, runner.family
    stacks = runner.fused_stacks()
    layer_lists: Any = [family.layers(stack) for stack in family.stacks(model)]
    sides = family.encoder(model) in stacks, family.decoder(model) in stacks
    if all(sides) and runner.has_stock_head():
        losses = functools.partial(_stock_loss, family), functools.partial(_fused_loss, family)
    else:
        losses = (
            functools.partial(_stacks_score, family, sides, None),
            functools.partial(_stacks_score, family, sides, forward),
        )
    return Subject(model, layer_lists, *losses, family.called_modules(model) if family.encoder(model) is None else ())


def _stock_loss(family: Family, model: PreTrainedModel, sentences: Sentences) -> torch.Tensor:
    batch = _batch(family, model, sentences)
    output = family.model_class.forward(model, **batch, use_cache=False, return_dict=True)
    return output.loss.float() * (batch["labels"] != IGNORED).sum()


def _fused_loss(family: Family, model: PreTrainedModel, sentences: Sentences) -> torch.Tensor:
    return Runner(model, family).summed_loss(_batch(family, model, sentences), 0.0, None)[0]


def _stacks_score(
    family: Family, sides: tuple[bool, bool], forward: StackForward | None, model: PreTrainedModel, sentences: Sentences
) -> torch.Tensor:
    """For a model with the user's code around its fused `sides`. Without `forward`, stock's code runs those."""
    encoder, decoder, batch = family.encoder(model), family.decoder(model), _batch(family, model, sentences)
    runner, labels = Runner(model, family), batch.pop("labels")

    def run(stack: PreTrainedModel, **arguments: object) -> torch.Tensor:
        arguments |= _ONLY_FEATURES
        return (stack(**arguments) if forward is None else forward(runner, stack, arguments))[0]

    if encoder is None or not sides[0]:
        first: Any = family.layers(decoder)[0]
        width = first.encoder_attn.k_proj.in_features if encoder is None else model.config.hidden_size
        like, length = decoder.embed_tokens.weight, batch.get("attention_mask", labels).shape[1]
        memory = sentences.features(len(labels), length, width, like=like)
    else:
        memory = run(encoder, **{name: batch[name] for name in family.source_names if name in batch})
    if not sides[1]:
        return sentences.score(memory[batch["attention_mask"].bool()] if "attention_mask" in batch else memory)
    source = {"encoder_hidden_states": memory, "encoder_attention_mask": batch.get("attention_mask")}
    features = run(decoder, input_ids=labels.clamp(min=0), use_cache=False, **source)
    return sentences.score(features[labels != IGNORED])


def _batch(family: Family, model: PreTrainedModel, sentences: Sentences) -> dict[str, torch.Tensor]:
    """Also sets the replica up for it."""
    encoder, decoder = family.encoder(model), family.decoder(model)
    config, table = _own_config(model), decoder.embed_tokens.weight
    padding, lengths, positions = config.pad_token_id or 0, sentences.target_lengths, family.most_positions(decoder)
    labels = sentences.ids(lengths, len(table), padding, positions)
    batch = {"labels": labels.masked_fill(~sentences.real(lengths, positions), IGNORED)}
    if config.pad_token_id is None or getattr(config, "decoder_start_token_id", None) is None:
        batch["decoder_input_ids"] = labels.roll(1, 1)
    lengths = sentences.source_lengths
    if encoder is not None and "input_ids" in family.source_names:
        positions = family.most_positions(encoder)
        batch["input_ids"] = sentences.ids(lengths, len(encoder.embed_tokens.weight), padding, positions)
        batch["attention_mask"] = sentences.real(lengths, positions).long()
    elif encoder is not None:
        frames = min(_FRAMES * max(lengths), 2 * config.max_source_positions)
        if hasattr(config, "num_mel_bins"):  # Whisper takes exactly two frames for each of its positions
            config.max_source_positions = encoder.embed_positions.num_embeddings = frames // 2
            shape = config.num_mel_bins, frames
        else:
            shape = frames, config.input_feat_per_channel * config.input_channels
        batch["input_features"] = sentences.features(len(lengths), *shape, like=table)
    return {name: tensor.to(table.device) for name, tensor in batch.items()}


def _own_config(model: PreTrainedModel) -> Any:
    """Gives the replica settings that draw no random numbers and allow fp32. Returns its decoder's."""
    configs: dict[int, Any] = {}
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False
        if (config := vars(module).get("config")) is not None:
            module.config = own = configs.setdefault(id(config), copy.copy(config))
            own.apply_spec_augment = False
            # Under SDPA, UMT5's decoder in transformers 5.17 sees the tokens that it is to predict.
            if own._attn_implementation != "sdpa" or own.model_type == "umt5":
                own._attn_implementation_internal = "eager"
    return getattr(model.config, "decoder", model.config)
