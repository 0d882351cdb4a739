"""Stock's encoder and decoder, with checks on their input and a fused path for decoding."""

from __future__ import annotations

from typing import Any

import torch
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules import LearnedPositionalEmbedding

from lsaccel.fairseq_ext.classes import overridden
from lsaccel.fairseq_ext.model import masks
from lsaccel.fairseq_ext.model.changes import verdict
from lsaccel.fairseq_ext.model.checks import check_ids, check_length, check_sentences
from lsaccel.fairseq_ext.model.decoding import DecodingCache
from lsaccel.fairseq_ext.model.describing import embedding_obstacle, layer_obstacle, norm_obstacle
from lsaccel.fairseq_ext.model.layers import FusedDecoderLayer, FusedEncoderLayer

_STATE = "lsaccel"


class FusedEncoder(TransformerEncoderBase):
    def forward_embedding(self, src_tokens: torch.Tensor, token_embedding: torch.Tensor | None = None) -> Any:
        if src_tokens.dim() == 2 and not src_tokens.is_floating_point():
            if token_embedding is None and isinstance(self.embed_tokens, torch.nn.Embedding):
                check_ids("source", src_tokens, len(self.embed_tokens.weight))
            check_sentences("source", src_tokens, self.padding_idx, self.max_positions())
        return super().forward_embedding(src_tokens, token_embedding)


class FusedDecoder(TransformerDecoderBase):
    def extract_features_scriptable(
        self,
        prev_output_tokens: torch.Tensor,
        encoder_out: Any,
        incremental_state: Any = None,
        full_context_alignment: bool = False,
        alignment_layer: int | None = None,
        alignment_heads: int | None = None,
    ) -> Any:
        self._check(prev_output_tokens, incremental_state is not None)
        cache = None if incremental_state is None else self._cache(incremental_state, prev_output_tokens, encoder_out)
        if cache is None:
            return super().extract_features_scriptable(
                *(prev_output_tokens, encoder_out, incremental_state),
                *(full_context_alignment, alignment_layer, alignment_heads),
            )
        features, extra = cache.step(self, prev_output_tokens, alignment_layer, alignment_heads)
        return features if self.project_out_dim is None else self.project_out_dim(features), extra

    def buffered_future_mask(self, tensor: torch.Tensor) -> torch.Tensor:
        mask = super().buffered_future_mask(tensor)
        # Each layer gets a new slice of the one buffer, which need be examined only once.
        return masks.mark_causal(mask) if has_causal_mask(self) else mask

    def reorder_incremental_state(self, incremental_state: Any, new_order: torch.Tensor) -> None:
        if (cache := self._present_cache(incremental_state)) is not None:
            cache.reorder(new_order)

    def reorder_incremental_state_scripting(self, incremental_state: Any, new_order: torch.Tensor) -> None:
        if self._present_cache(incremental_state) is not None and len(incremental_state) == 1:
            self.reorder_incremental_state(incremental_state, new_order)  # no other module has state to visit
        else:
            super().reorder_incremental_state_scripting(incremental_state, new_order)

    def _check(self, tokens: torch.Tensor, incremental: bool) -> None:
        if isinstance(self.embed_tokens, torch.nn.Embedding):
            check_ids("target", tokens[:, -1] if incremental else tokens, len(self.embed_tokens.weight))
        # Sinusoids go on for ever, and stock's --add-bos-token counts on that.
        if isinstance(self.embed_positions, LearnedPositionalEmbedding):
            if incremental:
                check_length("target", tokens.shape[1], self.embed_positions.max_positions)
            else:
                check_sentences("target", tokens, self.padding_idx, self.embed_positions.max_positions)

    def _present_cache(self, incremental_state: Any) -> DecodingCache | None:
        return (self.get_incremental_state(incremental_state, _STATE) or {}).get("cache")

    def _cache(self, incremental_state: Any, tokens: torch.Tensor, encoder_out: Any) -> DecodingCache | None:
        """The first step chooses between the fused cache and stock's, for the whole search."""
        state = self.get_incremental_state(incremental_state, _STATE)
        if state is None:
            fused = (
                not torch.is_grad_enabled()
                and verdict(self, _decoding_obstacle).reason is None
                and not (self.training and self.decoder_layerdrop)
                and not any(layer.self_attn._get_input_buffer(incremental_state) for layer in self.layers)
            )
            state = {"cache": DecodingCache.start(self, len(tokens), encoder_out) if fused else None}
            self.set_incremental_state(incremental_state, _STATE, state)
        return state["cache"]


def layers_of(coder: Any) -> list[Any]:
    """Every layer: iterating over `coder.layers` would apply LayerDrop, and draw random numbers."""
    return list(coder.layers.children())


def has_causal_mask(decoder: Any) -> bool:
    mask = decoder._future_mask
    return not mask.numel() or masks.is_causal(mask, len(mask))


def forward_obstacle(layer: Any) -> str | None:
    forward = getattr(layer, "precheckpoint_forward", layer.forward)
    if getattr(forward, "__func__", None) in (FusedEncoderLayer.forward, FusedDecoderLayer.forward):
        return None
    return f"{type(layer).__name__} overrides forward"


def stack_obstacle(coder: Any) -> str | None:
    """What keeps an encoder or a decoder from running as one embedding and one stack."""
    layers = layers_of(coder)
    if not layers or len(layers) != len(coder.layers):
        return "it has no layers, or uses a layer twice"
    for layer in layers:
        if not isinstance(layer, (FusedEncoderLayer, FusedDecoderLayer)):
            return f"{type(layer).__name__} is not one of stock's Transformer layers"
        if reason := forward_obstacle(layer) or layer_obstacle(layer):
            return reason
    if len({(layer.normalize_before, getattr(layer, "encoder_attn", None) is None) for layer in layers}) > 1:
        return "its layers differ in kind"
    return embedding_obstacle(coder) or norm_obstacle(*filter(None, [coder.layer_norm]))


def _decoding_obstacle(decoder: Any) -> str | None:
    # An override would not know of the fused cache.
    reordering = ["reorder_incremental_state", "reorder_incremental_state_scripting"]
    return overridden(decoder, reordering, FusedDecoder) or stack_obstacle(decoder)
