"""Whisper and Speech2Text: BART's layers behind convolutions, which run as stock's own modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import dropout, gelu
from transformers import PreTrainedModel

from lsaccel.engine.batch.host_copies import on_host
from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.hf_ext.families.bart import BartFamily
from lsaccel.hf_ext.families.family import Source


class WhisperFamily(BartFamily):
    """Every frame is attended to, silence included. `attention_mask` only tells SpecAugment where the speech ends."""

    head_name = "proj_out"
    source_names = ("input_features", "attention_mask")

    def called_modules(self, model: PreTrainedModel) -> Sequence[torch.nn.Module]:
        encoder = model.model.encoder
        return encoder.conv1, encoder.conv2, encoder.embed_positions

    def augment(self, model: PreTrainedModel, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        mask = inputs.get("attention_mask")
        mask = None if mask is None else torch.from_numpy(on_host(mask))
        return {"input_features": model.model._mask_input_features(_whisper_features(model, inputs), mask)}

    def front(self, model: PreTrainedModel, inputs: Mapping[str, Any]) -> Source:
        encoder = model.model.encoder
        frames = encoder.conv1(_whisper_features(model, inputs))
        # Scripts mark a frozen convolution's output as needing a gradient, which only stock's checkpointing requires.
        frames = frames.detach() if frames.is_leaf else frames
        frames = gelu(encoder.conv2(gelu(frames))).transpose(1, 2)
        # The sum takes the layout of its first term, so this order also transposes the frames into rows.
        rows = encoder.embed_positions(torch.arange(frames.shape[1], device=frames.device)) + frames
        return Source.of(dropout(rows, encoder.dropout, encoder.training))

    def attended(self, model: PreTrainedModel, encoded: torch.Tensor, mask: torch.Tensor | None) -> Source:
        return Source.of(encoded)

    def returns_cache(self, model: PreTrainedModel, source: object) -> bool:
        return not isinstance(source, torch.Tensor) or source.shape[-1] <= 2 * model.config.max_source_positions

    def embedding_scale(self, stack: PreTrainedModel) -> float:
        return 1.0  # its stacks have an `embed_scale`, and do not use it


class Speech2TextFamily(BartFamily):
    source_names = ("input_features", "attention_mask")

    def called_modules(self, model: PreTrainedModel) -> Sequence[torch.nn.Module]:
        return model.model.encoder.conv, model.model.encoder.embed_positions

    def front(self, model: PreTrainedModel, inputs: Mapping[str, Any]) -> Source:
        encoder = model.model.encoder
        source = Source.of(encoder.embed_scale * encoder.conv(_features(inputs)), inputs.get("attention_mask"), encoder)
        positions = encoder.embed_positions(to_device(~source.real, source.values.device).long())
        return source._replace(values=dropout(source.values + positions, encoder.dropout, encoder.training))

    def attended(self, model: PreTrainedModel, encoded: torch.Tensor, mask: torch.Tensor | None) -> Source:
        return Source.of(encoded, mask, model.model.encoder)


def _features(inputs: Mapping[str, Any]) -> torch.Tensor:
    features = inputs.get("input_features")
    if not isinstance(features, torch.Tensor) or features.dim() != 3:
        raise Obstacle("it is not given a batch of input_features")
    return features


def _whisper_features(model: PreTrainedModel, inputs: Mapping[str, Any]) -> torch.Tensor:
    features, frames = _features(inputs), 2 * model.config.max_source_positions
    if features.shape[2] != frames:
        raise Obstacle(f"its input_features are not {frames} frames long")
    return features
