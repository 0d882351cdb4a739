"""Fused encoder and decoder layers behind stock's interface: padded `[length, batch, width]` tensors and autograd.

A layer runs stock's `forward` for a call that the blocks cannot serve, and says so in the log once.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase, TransformerEncoderLayerBase

from lsaccel.blocks.stack import Stack
from lsaccel.engine.autograd import run_stack
from lsaccel.engine.weights import Bind, linear
from lsaccel.fairseq_ext.model import describing, masks
from lsaccel.fairseq_ext.model.changes import verdict
from lsaccel.fairseq_ext.model.describing import layer_obstacle, present_rate
from lsaccel.ops.attention import Spans

logger = logging.getLogger("lsaccel")

_ODD_MASK = "an attention mask is neither causal nor padding at the ends of sentences"


class FusedEncoderLayer(TransformerEncoderLayerBase):
    def forward(
        self, x: torch.Tensor, encoder_padding_mask: torch.Tensor | None, attn_mask: torch.Tensor | None = None
    ) -> Any:
        if _can_fuse(self, x):
            spans = masks.spans_for(encoder_padding_mask, x, x) if attn_mask is None else None
            if spans is not None:
                return _run(self, lambda bind: describing.describe_layers(bind, [self], present_rate), x, spans)
            note_stock_layers(_ODD_MASK)
        return super().forward(x, encoder_padding_mask, attn_mask)


class FusedDecoderLayer(TransformerDecoderLayerBase):
    def forward(
        self,
        x: torch.Tensor,
        encoder_out: torch.Tensor | None = None,
        encoder_padding_mask: torch.Tensor | None = None,
        incremental_state: Any = None,
        prev_self_attn_state: Any = None,
        prev_attn_state: Any = None,
        self_attn_mask: torch.Tensor | None = None,
        self_attn_padding_mask: torch.Tensor | None = None,
        need_attn: bool = False,
        need_head_weights: bool = False,
    ) -> Any:
        states = (incremental_state, prev_self_attn_state, prev_attn_state)
        if any(state is not None for state in states):
            note_stock_layers(f"the decoding cache is stock's: {verdict(self, layer_obstacle).reason or _OWN_DECODER}")
        elif _can_fuse(self, x):
            causal, memory = self_attn_mask is not None, None if self.encoder_attn is None else encoder_out
            spans = cross_spans = None
            if self_attn_mask is None or masks.is_causal(self_attn_mask, len(x)):
                spans = masks.spans_for(self_attn_padding_mask, x, x, causal)
            if memory is not None and memory.shape[1] == x.shape[1] and len(memory):
                cross_spans = masks.spans_for(encoder_padding_mask, x, memory)
            if spans is not None and (memory is None or cross_spans is not None):
                weigh = need_attn or need_head_weights or (self.need_attn and not self.training)
                output, queries = self._fused(x, spans, memory, cross_spans, weigh)
                if queries is None:
                    return output, None, None
                weights = self._attention_weights(queries, memory, encoder_padding_mask)
                return output, weights if need_head_weights else weights.mean(dim=0), None
            note_stock_layers(_ODD_MASK)
        return super().forward(
            *(x, encoder_out, encoder_padding_mask, *states),
            *(self_attn_mask, self_attn_padding_mask, need_attn, need_head_weights),
        )

    def _fused(
        self, x: torch.Tensor, spans: Spans, memory: torch.Tensor | None, cross_spans: Spans | None, weigh: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The layer's output and, with `weigh`, its state before cross-attention."""
        first, last = describing.describe_self_attention, describing.describe_feed_forward
        if memory is None:
            return _run(self, self._describe(first, last), x, spans), None
        cross = describing.describe_cross_attention
        if not weigh:
            return _run(self, self._describe(first, cross, last), x, spans, memory, cross_spans), None
        x = _run(self, self._describe(first), x, spans)
        return _run(self, self._describe(cross, last), x, spans, memory, cross_spans), x

    def _describe(self, *sublayers: Callable[..., Any]) -> Callable[[Bind], Stack]:
        def describe(bind: Bind) -> Stack:
            attention = self.encoder_attn if describing.describe_cross_attention in sublayers else None
            memory = None if attention is None else linear(bind, attention.k_proj, attention.v_proj)
            layer = [sublayer(bind, self, present_rate) for sublayer in sublayers]
            return Stack([layer], self.normalize_before, memory=memory)

        return describe

    def _attention_weights(self, x: torch.Tensor, memory: Any, padding: torch.Tensor | None) -> torch.Tensor:
        """`[heads, batch, target, source]`, in fp32 and differentiable. The fused kernel never stores these."""
        attention = self.encoder_attn
        queries = attention.q_proj(self.encoder_attn_layer_norm(x) if self.normalize_before else x) * attention.scaling
        heads = (attention.num_heads, attention.head_dim)
        scores = torch.einsum(
            "tbhd,sbhd->hbts", queries.unflatten(2, heads), attention.k_proj(memory).unflatten(2, heads)
        )
        if padding is not None:
            scores = scores.masked_fill(padding.bool()[:, None], -torch.inf)
        return scores.softmax(dim=-1, dtype=torch.float32)


_OWN_DECODER = "the decoder is modified, has a hook or needs gradients"


@functools.cache
def note_stock_layers(reason: str) -> None:
    logger.info("some calls run stock's layers (%s)", reason)


def _can_fuse(layer: Any, x: torch.Tensor) -> bool:
    reason = verdict(layer, layer_obstacle).reason
    if reason is None and (x.dim() != 3 or not x.numel()):
        reason = "the input is empty, or is not [length, batch, width]"
    if reason is not None:
        note_stock_layers(reason)
    return reason is None


def _run(
    layer: Any,
    describe: Callable[[Bind], Stack],
    x: torch.Tensor,
    spans: Spans,
    memory: torch.Tensor | None = None,
    cross_spans: Spans | None = None,
) -> torch.Tensor:
    drops = any(map(present_rate, verdict(layer, layer_obstacle).dropouts))
    sources = None if memory is None else _rows(memory)
    rows = run_stack(describe, _rows(x), spans, training=drops, memory=sources, cross_spans=cross_spans)
    # A copy in stock's memory order, since callers view the result and change it in place.
    return rows.view(x.shape[1], x.shape[0], -1).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1).reshape(-1, x.shape[2])
