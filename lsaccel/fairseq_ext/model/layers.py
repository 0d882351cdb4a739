"""Fused layers behind stock's interface, for whoever calls one alone: padded `[length, batch, width]` tensors.

These calls have no graphs. A layer runs stock's `forward` for a call that the blocks cannot serve.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from fairseq.modules import FairseqDropout
from fairseq.modules.checkpoint_activations import CheckpointFunction
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase, TransformerEncoderLayerBase

from lsaccel.blocks.stack import Stack
from lsaccel.engine.checks.snapshot import has_own_hooks, snapshot
from lsaccel.engine.params.weights import Bind, linear
from lsaccel.engine.run.parts import run_stack
from lsaccel.engine.torch_private import global_module_hooks
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.classes import patched, patched_class, patched_function
from lsaccel.fairseq_ext.model import describing, masks
from lsaccel.fairseq_ext.model.describing import layers_of, present_rate
from lsaccel.fairseq_ext.model.obstacles import embedding_obstacle, layer_obstacle, norm_obstacle
from lsaccel.ops.attention import Spans

OWNER = "_lsaccel_owner"  # the attribute in which a layer keeps the name of the class that holds it
_ODD_MASK = "an attention mask is neither causal nor padding at the ends of sentences"


class FusedEncoderLayer(TransformerEncoderLayerBase):
    def forward(
        self, x: torch.Tensor, encoder_padding_mask: torch.Tensor | None, attn_mask: torch.Tensor | None = None
    ) -> Any:
        if _can_fuse(self, x):
            spans = masks.spans_for(encoder_padding_mask, x, x) if attn_mask is None else None
            if spans is not None:
                return _run(self, lambda bind: describing.describe_layers(bind, [self], present_rate), x, spans)
            paths.outside_graphs(type(self).__name__, _ODD_MASK)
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
        if all(state is None for state in states) and _can_fuse(self, x):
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
                weights = self.attention_weights(queries, memory, encoder_padding_mask)
                return output, weights if need_head_weights else weights.mean(dim=0), None
            paths.outside_graphs(type(self).__name__, _ODD_MASK)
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

    def attention_weights(self, x: torch.Tensor, memory: Any, padding: torch.Tensor | None) -> torch.Tensor:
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


def forward_obstacle(layer: Any) -> str | None:
    """What keeps a layer from running as part of a stack, where its `forward` is never called."""
    if not isinstance(layer, (FusedEncoderLayer, FusedDecoderLayer)):
        return f"{type(layer).__name__} is not one of stock's Transformer layers"
    forward = getattr(layer, "precheckpoint_forward", layer.forward)
    if getattr(forward, "__func__", None) not in (FusedEncoderLayer.forward, FusedDecoderLayer.forward):
        return f"{type(layer).__name__} overrides forward"
    if hasattr(layer, "precheckpoint_forward") and (
        reason := patched_function(layer.forward) or patched_class(CheckpointFunction)
    ):
        return reason
    return patched(type(layer), ["__call__"]) or layer_obstacle(layer)


def stack_obstacle(owner: Any) -> str | None:
    """What keeps an encoder or a decoder from running as one embedding and one stack."""
    layers = layers_of(owner)
    if not layers or len(set(map(id, layers))) < len(layers):
        return f"{type(owner).__name__} has no layers, or uses a layer twice"
    if reason := next(filter(None, map(forward_obstacle, layers)), None):
        return reason
    if len({(layer.normalize_before, getattr(layer, "encoder_attn", None) is None) for layer in layers}) > 1:
        return f"the layers of {type(owner).__name__} differ in kind"
    return embedding_obstacle(owner) or norm_obstacle(*filter(None, [owner.layer_norm]))


def hook_obstacle(module: torch.nn.Module) -> str | None:
    if any(global_module_hooks()):
        return "every module has a hook"
    hooked = next((part for part in module.modules() if has_own_hooks(part)), None)
    return None if hooked is None else f"a {type(hooked).__name__} has a hook"


def dropouts_in(module: torch.nn.Module) -> list[FairseqDropout]:
    return [part for part in module.modules() if isinstance(part, FairseqDropout)]


def _can_fuse(layer: Any, x: torch.Tensor) -> bool:
    if (owner := vars(layer).get(OWNER, type(layer).__name__)) is not None:
        paths.layers_alone(owner)
    state = snapshot(layer)
    return x.dim() == 3 and x.numel() > 0 and not state.has_inner_hooks() and state.cached(layer_obstacle) is None


def _run(
    layer: Any,
    describe: Callable[[Bind], Stack],
    x: torch.Tensor,
    spans: Spans,
    memory: torch.Tensor | None = None,
    cross_spans: Spans | None = None,
) -> torch.Tensor:
    drops = any(map(present_rate, snapshot(layer).cached(dropouts_in)))
    sources = None if memory is None else _rows(memory)
    rows = run_stack(describe, _rows(x), spans, training=drops, memory=sources, cross_spans=cross_spans)
    # A copy in stock's memory order, since callers view the result and change it in place.
    return rows.view(x.shape[1], x.shape[0], -1).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1).reshape(-1, x.shape[2])
