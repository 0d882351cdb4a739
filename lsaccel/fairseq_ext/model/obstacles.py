"""What keeps a module from being described to the blocks. Each check returns the reason, or None."""

from __future__ import annotations

from typing import Any

import torch
from fairseq.models import BaseFairseqModel, FairseqDecoder
from fairseq.models.speech_to_text.s2t_transformer import S2TTransformerModel
from fairseq.models.transformer import TransformerModelBase
from fairseq.modules import (
    FairseqDropout,
    LearnedPositionalEmbedding,
    MultiheadAttention,
    SinusoidalPositionalEmbedding,
    layer_norm,
)
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase

from lsaccel.engine.checks.snapshot import alteration
from lsaccel.fairseq_ext.classes import altered, changed
from lsaccel.fairseq_ext.model.describing import activation_name
from lsaccel.fairseq_ext.model.linear_attention import LinearAttention
from lsaccel.nn.linear_attention import module_obstacle

PROBABILITY_METHODS = ("get_normalized_probs",)
_NORMS = (torch.nn.LayerNorm, getattr(layer_norm, "FusedLayerNorm", torch.nn.LayerNorm))
_UNFUSED_LAYER_OPTIONS = {
    "attn_ln": "--scale-attn",
    "c_attn": "--scale-heads",
    "ffn_layernorm": "--scale-fc",
    "w_resid": "--scale-resids",
    "cross_self_attention": "--cross-self-attention",
    "quant_noise": "--quant-noise-pq",
    "return_fc": "return_fc",
    "onnx_trace": "ONNX export",
}


def layer_obstacle(layer: Any) -> str | None:
    """What keeps the blocks from computing what stock's `forward` would, for this layer."""
    for name, flag in _UNFUSED_LAYER_OPTIONS.items():
        value = getattr(layer, name, None)
        if isinstance(value, (torch.Tensor, torch.nn.Module)) or value:
            return f"{flag} has no fused form"
    if activation_name(layer) is None:
        return f"its activation function, {getattr(layer.activation_fn, '__name__', 'a module')}, has no fused form"
    stock = next(cls for cls in type(layer).__mro__ if cls.__module__ == TransformerDecoderLayerBase.__module__)
    cross = getattr(layer, "encoder_attn", None)
    return (
        changed(layer, stock, ["forward"])
        or _foreign(torch.nn.Linear, layer.fc1, layer.fc2)
        or _foreign(FairseqDropout, layer.dropout_module, layer.activation_dropout_module)
        or norm_obstacle(layer.self_attn_layer_norm, layer.final_layer_norm)
        or _attention_obstacle(layer.self_attn)
        or (None if cross is None else _attention_obstacle(cross) or norm_obstacle(layer.encoder_attn_layer_norm))
    )


def embedding_obstacle(owner: Any) -> str | None:
    tokens, positions = owner.embed_tokens, owner.embed_positions
    if getattr(owner, "project_in_dim", None) is not None:
        return "--decoder-input-dim differs from the decoder's width"
    if owner.quant_noise is not None:
        return "--quant-noise-pq has no fused form"
    reason = _foreign(torch.nn.Embedding, tokens) or _foreign(FairseqDropout, owner.dropout_module)
    if positions is not None:
        reason = reason or _foreign((SinusoidalPositionalEmbedding, LearnedPositionalEmbedding), positions)
    if reason is not None:
        return reason
    for table in filter(None, (tokens, positions)):
        special = any(getattr(table, name, None) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
        if special or table.padding_idx is None or table.padding_idx != owner.padding_idx:
            return "an embedding has options that stock's does not use"
    return norm_obstacle(*filter(None, [owner.layernorm_embedding]))


def softmax_obstacle(model: Any) -> str | None:
    """What makes the model's probabilities other than a plain softmax of its logits."""
    decoder = getattr(model, "decoder", None)
    if not isinstance(decoder, FairseqDecoder):
        return f"{type(model).__name__} has no decoder"
    if getattr(decoder, "adaptive_softmax", None) is not None:
        return "the decoder has an adaptive softmax"
    return altered(decoder, PROBABILITY_METHODS, FairseqDecoder) or altered(
        model, PROBABILITY_METHODS, BaseFairseqModel, TransformerModelBase, S2TTransformerModel
    )


def projection_obstacle(decoder: Any) -> str | None:
    if decoder.adaptive_softmax is not None:
        return "--adaptive-softmax-cutoff has no fused form"
    if decoder.project_out_dim is not None:
        return "--decoder-output-dim differs from the decoder's width"
    return _foreign(torch.nn.Linear, decoder.output_projection)


def norm_obstacle(*modules: Any) -> str | None:
    reason = _foreign(_NORMS, *modules)
    if reason is None and any(module.weight is None or module.bias is None for module in modules):
        return "a LayerNorm lacks its weight or its bias"
    return reason


def _attention_obstacle(attention: Any) -> str | None:
    if isinstance(attention, LinearAttention):
        return _foreign(LinearAttention, attention) or module_obstacle(attention)
    if reason := _foreign(MultiheadAttention, attention):
        return reason
    if getattr(attention, "use_xformers", False):
        return "--*-xformers-att-config has no fused form"
    inputs = (attention.q_proj, attention.k_proj, attention.v_proj)
    if reason := _foreign(torch.nn.Linear, *inputs, attention.out_proj):
        return reason
    if (
        attention.bias_k is not None
        or attention.add_zero_attn
        or attention.scaling != attention.head_dim**-0.5
        or len({projection.bias is None for projection in inputs}) > 1
    ):
        return "its attention has options that have no fused form"
    return _foreign(FairseqDropout, attention.dropout_module)


def _foreign(stock: type | tuple[type, ...], *modules: Any) -> str | None:
    kinds = stock if isinstance(stock, tuple) else (stock,)
    for module in modules:
        if type(module) not in kinds:
            return f"{type(module).__name__} stands in for {kinds[0].__name__}"
        if reason := alteration(module, "fairseq"):
            return f"a {type(module).__name__} {reason}"
    return None
