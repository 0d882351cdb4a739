"""Stock fairseq's modules in the terms of the blocks, and what keeps a module from being so described."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq import utils
from fairseq.modules import (
    FairseqDropout,
    LearnedPositionalEmbedding,
    MultiheadAttention,
    SinusoidalPositionalEmbedding,
    gelu,
    gelu_accurate,
    layer_norm,
)
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase

from lsaccel.blocks.attention import CrossAttention, SelfAttention
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.engine.weights import Bind, linear, norm
from lsaccel.fairseq_ext.classes import overridden
from lsaccel.ops.attention import Heads

Rate = Callable[[FairseqDropout], float]

_NORMS = (torch.nn.LayerNorm, getattr(layer_norm, "FusedLayerNorm", torch.nn.LayerNorm))
_ACTIVATIONS = {
    torch.nn.functional.relu: "relu",
    gelu: "gelu",
    gelu_accurate: "gelu_tanh",
    torch.tanh: "tanh",
    utils.relu_squared: "relu_squared",
}
_LINEAR_ACTIVATION = utils.get_activation_fn("linear").__code__  # stock makes a new lambda for each layer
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


def training_rate(dropout: FairseqDropout) -> float:
    return float(dropout.p)


def present_rate(dropout: FairseqDropout) -> float:
    return float(dropout.p) if dropout.training or dropout.apply_during_inference else 0.0


def describe_layers(bind: Bind, layers: Sequence[Any], rate: Rate, final_norm: Any = None) -> Stack:
    """Layers that all put their norms on the same side. The keys and values of the source are one product."""
    described, memory, kv_start = [], [], 0
    for layer in layers:
        sublayers: list[Sublayer] = [describe_self_attention(bind, layer, rate)]
        if (attention := getattr(layer, "encoder_attn", None)) is not None:
            sublayers.append(describe_cross_attention(bind, layer, rate, kv_start))
            memory += [attention.k_proj, attention.v_proj]
            kv_start += 2 * attention.k_proj.out_features
        described.append((*sublayers, describe_feed_forward(bind, layer, rate)))
    return Stack(
        described, layers[0].normalize_before, norm(bind, final_norm), linear(bind, *memory) if memory else None
    )


def describe_self_attention(bind: Bind, layer: Any, rate: Rate) -> SelfAttention:
    attention = layer.self_attn
    return SelfAttention(
        linear(bind, attention.q_proj, attention.k_proj, attention.v_proj),
        linear(bind, attention.out_proj),
        Heads(attention.num_heads, attention.head_dim),
        norm(bind, layer.self_attn_layer_norm),
        rate(layer.dropout_module),
        rate(attention.dropout_module),
    )


def describe_cross_attention(bind: Bind, layer: Any, rate: Rate, kv_start: int = 0) -> CrossAttention:
    attention = layer.encoder_attn
    return CrossAttention(
        linear(bind, attention.q_proj),
        linear(bind, attention.out_proj),
        Heads(attention.num_heads, attention.head_dim),
        norm(bind, layer.encoder_attn_layer_norm),
        rate(layer.dropout_module),
        rate(attention.dropout_module),
        kv_start,
    )


def describe_feed_forward(bind: Bind, layer: Any, rate: Rate) -> FeedForward:
    return FeedForward(
        linear(bind, layer.fc1),
        linear(bind, layer.fc2),
        str(_activation(layer)),
        norm(bind, layer.final_layer_norm),
        rate(layer.dropout_module),
        rate(layer.activation_dropout_module),
    )


def describe_embedding(bind: Bind, coder: Any, rate: Rate, positions: torch.Tensor | None) -> Embedding:
    """That of an encoder or a decoder, with `positions` from `position_table`."""
    tokens = coder.embed_tokens
    return Embedding(
        bind(tokens.weight),
        bind(positions),
        float(coder.embed_scale),
        tokens.padding_idx,
        norm(bind, coder.layernorm_embedding),
        rate(coder.dropout_module),
    )


def position_table(coder: Any, length: int) -> torch.Tensor | None:
    """Its row `padding_idx + 1` is the first token's. Sinusoids are made for `length` tokens."""
    module = coder.embed_positions
    if not isinstance(module, SinusoidalPositionalEmbedding):
        return None if module is None else module.weight
    rows = module.padding_idx + 1 + length
    if module.weights is None or len(module.weights) < rows:
        module.weights = module.get_embedding(rows, module.embedding_dim, module.padding_idx)
    module.weights = module.weights.to(coder.embed_tokens.weight)  # as stock's forward does
    return module.weights[:rows]


def layer_obstacle(layer: Any) -> str | None:
    """What keeps the blocks from computing what stock's `forward` would, for this layer."""
    for name, flag in _UNFUSED_LAYER_OPTIONS.items():
        value = getattr(layer, name, None)
        if isinstance(value, (torch.Tensor, torch.nn.Module)) or value:
            return f"{flag} has no fused twin"
    if _activation(layer) is None:
        return "its activation function has no fused twin"
    stock = next(cls for cls in type(layer).__mro__ if cls.__module__ == TransformerDecoderLayerBase.__module__)
    cross = getattr(layer, "encoder_attn", None)
    return (
        overridden(layer, ["residual_connection"], stock)
        or _foreign(torch.nn.Linear, layer.fc1, layer.fc2)
        or _foreign(FairseqDropout, layer.dropout_module, layer.activation_dropout_module)
        or norm_obstacle(layer.self_attn_layer_norm, layer.final_layer_norm)
        or _attention_obstacle(layer.self_attn)
        or (None if cross is None else _attention_obstacle(cross) or norm_obstacle(layer.encoder_attn_layer_norm))
    )


def embedding_obstacle(coder: Any) -> str | None:
    tokens, positions = coder.embed_tokens, coder.embed_positions
    if getattr(coder, "project_in_dim", None) is not None:
        return "--decoder-input-dim differs from the decoder's width"
    if coder.quant_noise is not None:
        return "--quant-noise-pq has no fused twin"
    reason = _foreign(torch.nn.Embedding, tokens) or _foreign(FairseqDropout, coder.dropout_module)
    if positions is not None:
        reason = reason or _foreign((SinusoidalPositionalEmbedding, LearnedPositionalEmbedding), positions)
    if reason is not None:
        return reason
    for table in filter(None, (tokens, positions)):
        special = any(getattr(table, name, None) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
        if special or table.padding_idx is None or table.padding_idx != coder.padding_idx:
            return "an embedding has options that stock's does not use"
    return norm_obstacle(*filter(None, [coder.layernorm_embedding]))


def projection_obstacle(decoder: Any) -> str | None:
    if decoder.adaptive_softmax is not None:
        return "--adaptive-softmax-cutoff has no fused twin"
    if decoder.project_out_dim is not None:
        return "--decoder-output-dim differs from the decoder's width"
    return _foreign(torch.nn.Linear, decoder.output_projection)


def norm_obstacle(*modules: Any) -> str | None:
    reason = _foreign(_NORMS, *modules)
    if reason is None and any(module.weight is None or module.bias is None for module in modules):
        return "a LayerNorm lacks its weight or its bias"
    return reason


def _attention_obstacle(attention: Any) -> str | None:
    if reason := _foreign(MultiheadAttention, attention):
        return reason
    if getattr(attention, "use_xformers", False):
        return "--*-xformers-att-config has no fused twin"
    inputs = (attention.q_proj, attention.k_proj, attention.v_proj)
    if reason := _foreign(torch.nn.Linear, *inputs, attention.out_proj):
        return reason
    if (
        attention.bias_k is not None
        or attention.add_zero_attn
        or attention.scaling != attention.head_dim**-0.5
        or len({projection.bias is None for projection in inputs}) > 1
    ):
        return "its attention has options that have no fused twin"
    return _foreign(FairseqDropout, attention.dropout_module)


def _foreign(stock: type | tuple[type, ...], *modules: Any) -> str | None:
    kinds = stock if isinstance(stock, tuple) else (stock,)
    for module in modules:
        if type(module) not in kinds:
            return f"{type(module).__name__} stands in for {kinds[0].__name__}"
        if "forward" in vars(module):
            return f"a {type(module).__name__} has a forward of its own"
    return None


def _activation(layer: Any) -> str | None:
    function = layer.activation_fn
    return "linear" if getattr(function, "__code__", None) is _LINEAR_ACTIVATION else _ACTIVATIONS.get(function)
