"""Stock's decoder, with its layers run as stages, and a fused cache for incremental decoding."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from fairseq.models.transformer import TransformerDecoderBase
from fairseq.modules import LearnedPositionalEmbedding, MultiheadAttention

from lsaccel.engine.batch.host_copies import on_host
from lsaccel.engine.batch.packing import Packing, token_positions
from lsaccel.engine.batch.tokens import Tokens
from lsaccel.engine.checks.snapshot import snapshot
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.classes import altered, changed, patched
from lsaccel.fairseq_ext.model import masks
from lsaccel.fairseq_ext.model.checks import check_length, check_sentences, check_tokens
from lsaccel.fairseq_ext.model.decoding import Decoding, DecodingCache
from lsaccel.fairseq_ext.model.describing import layers_of, present_rate
from lsaccel.fairseq_ext.model.layers import dropouts_in, hook_obstacle, stack_obstacle
from lsaccel.fairseq_ext.model.stages import Layers, Source

_STATE = "lsaccel"
_SOURCE_KEYS = ("encoder_out", "encoder_padding_mask")

Features = tuple[torch.Tensor, dict[str, Any]]

_without_extras = ContextVar[object]("without_extras", default=None)


@contextlib.contextmanager
def without_extras(decoder: object) -> Iterator[None]:
    """For a caller that reads only the logits: `decoder` then makes neither inner states nor attention weights."""
    token = _without_extras.set(decoder)
    try:
        yield
    finally:
        _without_extras.reset(token)


class FusedDecoder(TransformerDecoderBase):
    def extract_features_scriptable(
        self,
        prev_output_tokens: torch.Tensor,
        encoder_out: Any,
        incremental_state: Any = None,
        full_context_alignment: bool = False,
        alignment_layer: int | None = None,
        alignment_heads: int | None = None,
    ) -> Features:
        result = None
        if reason := changed(self, TransformerDecoderBase, ["extract_features_scriptable"], ["buffered_future_mask"]):
            paths.outside_graphs(type(self).__name__, reason)
        elif incremental_state is None:
            ids = on_host(prev_output_tokens)
            self._check(ids)
            arguments = (encoder_out, not full_context_alignment, alignment_layer, alignment_heads)
            result = self._run_stages(prev_output_tokens, ids, *arguments)
        else:
            self._check(prev_output_tokens[:, -1:].cpu().numpy(), prev_output_tokens.shape[1])
            if (cache := self._cache(incremental_state, prev_output_tokens, encoder_out)) is not None:
                result = cache.step(self, prev_output_tokens, alignment_layer, alignment_heads)
        if result is None:
            return super().extract_features_scriptable(
                *(prev_output_tokens, encoder_out, incremental_state),
                *(full_context_alignment, alignment_layer, alignment_heads),
            )
        return result if self.project_out_dim is None else (self.project_out_dim(result[0]), result[1])

    def _run_stages(
        self,
        tokens: torch.Tensor,
        ids: np.ndarray,
        encoder_out: Any,
        causal: bool,
        alignment_layer: int | None,
        alignment_heads: int | None,
    ) -> Features | None:
        """None if stock's loop must call the layers."""
        layers = Layers(self, "target")
        memory, memory_padding = (next(iter((encoder_out or {}).get(key, ())), None) for key in _SOURCE_KEYS)
        inputs = self._stage_inputs(ids, memory, memory_padding, causal) if layers.any_fused else None
        if isinstance(inputs, str):
            paths.outside_graphs(type(self).__name__, inputs)
        if not isinstance(inputs, tuple):
            return None
        (packing, source), real, weights = inputs, ids != self.padding_idx, None

        def call_layer(layer: Any, x: torch.Tensor, aligns: bool) -> torch.Tensor:
            nonlocal weights
            output, attention, _ = layer(
                *(x, memory, memory_padding, None),
                self_attn_mask=self.buffered_future_mask(x) if causal else None,
                self_attn_padding_mask=None if real.all() else tokens.eq(self.padding_idx),
                need_attn=aligns,
                need_head_weights=aligns,
            )
            weights = attention if aligns else weights
            return output

        x = Tokens.pack(packing, ids, token_positions(real)) if layers.embeds else self._embed(tokens)
        align = self.num_layers - 1 if alignment_layer is None else alignment_layer
        extras = _without_extras.get() is not self
        output, states, aligned = layers.run(
            x,
            packing,
            call_layer,
            causal=causal,
            source=source,
            states=extras,
            align=align if source and extras else None,
        )
        if aligned is not None:
            weights = aligned[0].attention_weights(aligned[1], memory, memory_padding)
        attention = None if weights is None else weights.to(output)[:alignment_heads].mean(dim=0)
        return output.transpose(0, 1), {"attn": [attention], "inner_states": states}

    def _stage_inputs(
        self, ids: np.ndarray, memory: torch.Tensor | None, memory_padding: torch.Tensor | None, causal: bool
    ) -> tuple[Packing, Source | None] | str:
        """How the target and the source lie as rows, or why stages cannot take them."""
        if causal and (reason := altered(self, ["buffered_future_mask"], FusedDecoder)):
            return f"it has an attention mask of its own: {reason}"
        if causal and not has_causal_mask(self):
            return "it has an attention mask of its own"
        packing = Packing.padded(ids != self.padding_idx) if ids.ndim == 2 else None
        if packing is None:
            return "its input is not ids with padding at the ends of sentences"
        attends = {getattr(layer, "encoder_attn", None) is not None for layer in layers_of(self)}
        if attends == {False}:
            return packing, None
        if attends != {True} or memory is None or memory.shape[1] != packing.batch:
            return "its layers do not all get a source for each sentence"
        fits = memory_padding is None or (
            memory_padding.shape == (packing.batch, len(memory)) and not memory_padding.is_floating_point()
        )
        source = masks.packing_of(memory_padding, packing.batch, len(memory)) if fits else None
        return "the source's mask is not padding at its ends" if source is None else (packing, Source(memory, source))

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """For an embedding that no stage can run: stock's modules, giving `[length, batch, width]`."""
        x = self.embed_scale * self.embed_tokens(tokens.contiguous())
        for module in filter(None, (self.quant_noise, self.project_in_dim)):
            x = module(x)
        if self.embed_positions is not None:
            x = x + self.embed_positions(tokens, incremental_state=None)
        for module in filter(None, (self.layernorm_embedding, self.dropout_module)):
            x = module(x)
        return x.transpose(0, 1)

    def buffered_future_mask(self, tensor: torch.Tensor) -> torch.Tensor:
        mask = super().buffered_future_mask(tensor)
        # Each layer gets a new slice of the one buffer, which need be examined only once.
        plain = has_causal_mask(self) and not patched(TransformerDecoderBase, ["buffered_future_mask"])
        return masks.mark_causal(mask) if plain else mask

    def reorder_incremental_state(self, incremental_state: Any, new_order: torch.Tensor) -> None:
        if (cache := self._present_cache(incremental_state)) is not None:
            cache.reorder(new_order)
        super().reorder_incremental_state(incremental_state, new_order)

    def reorder_incremental_state_scripting(self, incremental_state: Any, new_order: torch.Tensor) -> None:
        if self._present_cache(incremental_state) is not None and len(incremental_state) == 1:
            self.reorder_incremental_state(incremental_state, new_order)  # no other module has state to visit
        else:
            super().reorder_incremental_state_scripting(incremental_state, new_order)

    def _check(self, ids: np.ndarray, step: int | None = None) -> None:
        check_tokens("target", ids, self.embed_tokens)
        # Sinusoids go on for ever, and stock's --add-bos-token counts on that.
        if isinstance(self.embed_positions, LearnedPositionalEmbedding):
            if step is None:
                check_sentences("target", ids, self.padding_idx, self.embed_positions.max_positions)
            else:
                check_length("target", step, self.embed_positions.max_positions)

    def _present_cache(self, incremental_state: Any) -> DecodingCache | None:
        return (self.get_incremental_state(incremental_state, _STATE) or {}).get("cache")

    def _cache(self, incremental_state: Any, tokens: torch.Tensor, encoder_out: Any) -> DecodingCache | None:
        """The first step chooses between the fused cache and stock's, for the whole search."""
        state = self.get_incremental_state(incremental_state, _STATE)
        if state is None:
            fused = (
                not torch.is_grad_enabled()
                and self._decodes_fused()
                and not any(layer.self_attn._get_input_buffer(incremental_state) for layer in self.layers)
            )
            state = {"cache": DecodingCache.start(self, len(tokens), encoder_out) if fused else None}
            self.set_incremental_state(incremental_state, _STATE, state)
        return state["cache"]

    def _decodes_fused(self) -> bool:
        if (reason := self.decoding_obstacle()) is not None:
            paths.outside_graphs(f"decoding with {type(self).__name__}", reason)
        return reason is None

    def decoding_obstacle(self) -> str | None:
        """What keeps the engine from running this decoder's steps."""
        state = snapshot(self)
        if any(map(present_rate, state.cached(dropouts_in))) or (self.training and self.decoder_layerdrop):
            return "dropout is on"
        return state.cached(_decoding_obstacle) or (hook_obstacle(self) if state.has_inner_hooks() else None)

    def train(self, mode: bool = True) -> FusedDecoder:
        if mode and not self.training:
            Decoding.make_way_for_training(self)
        return super().train(mode)


def has_causal_mask(decoder: Any) -> bool:
    mask = decoder._future_mask
    return not mask.numel() or masks.is_causal(mask, len(mask))


def _decoding_obstacle(decoder: Any) -> str | None:
    # An override would not know of the fused cache.
    reordering = ["reorder_incremental_state", "reorder_incremental_state_scripting"]
    reason = altered(decoder, reordering, FusedDecoder) or patched(MultiheadAttention, reordering[:1])
    return reason or stack_obstacle(decoder)
