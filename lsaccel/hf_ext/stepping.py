"""The engine's decoder step, inside a search that transformers runs itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as DecoderOutput

from lsaccel.engine.decoding import DecodingCache, IncrementalDecoder
from lsaccel.engine.params.weights import compute_dtype

CACHE_NAMES = ("cache", "past_key_values")  # the second is that of earlier releases


class SteppedCache(EncoderDecoderCache):
    """Takes the place of a search's cache, under the argument `name`. A decoder that is given one calls `forward`."""

    def __init__(self, decoder: IncrementalDecoder, name: str) -> None:
        super().__init__(DynamicCache(), DynamicCache())
        self._decoder, self._name = decoder, name
        self._state: DecodingCache | None = None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self._state is None else self._state.steps

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        assert self._state is not None
        self._state.reorder(beam_idx.long())

    def forward(self, arguments: Mapping[str, Any]) -> DecoderOutput:
        """What the decoder returns for these arguments of its own `forward`."""
        ids, mask, positions = (arguments.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
        assert ids is not None
        if self._state is None:
            memory, real = arguments["encoder_hidden_states"], arguments.get("encoder_attention_mask")
            like = memory.new_empty(0, dtype=compute_dtype(memory))
            self._state = self._decoder.start(len(ids), like, memory, None if real is None else real != 0)
        features = []
        for column in range(-ids.shape[1], 0):
            real = None if mask is None else mask[:, column] != 0
            position = None if positions is None else positions[:, column]
            features.append(self._state.step(ids[:, column], real, position).features)
        return DecoderOutput(last_hidden_state=torch.stack(features, dim=1), **{self._name: self})
