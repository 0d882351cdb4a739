"""Stock fairseq's modules in the terms of the blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq import utils
from fairseq.models.speech_to_text.s2t_transformer import S2TTransformerEncoder
from fairseq.modules import (
    FairseqDropout,
    LayerDropModuleList,
    SinusoidalPositionalEmbedding,
    gelu,
    gelu_accurate,
)

from lsaccel.blocks.attention import CrossAttention, SelfAttention, with_kv_starts
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear_attention import LinearSelfAttention
from lsaccel.blocks.model import Side
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.engine.backend import offload_to_host
from lsaccel.engine.params.weights import Bind, linear, norm
from lsaccel.engine.torch_private import children
from lsaccel.nn.linear_attention import GatedLinearAttention, describe_branch
from lsaccel.ops.attention import Heads

Rate = Callable[[FairseqDropout], float]

_ACTIVATIONS = {
    torch.nn.functional.relu: "relu",
    gelu: "gelu",
    gelu_accurate: "gelu_tanh",
    torch.tanh: "tanh",
    utils.relu_squared: "relu_squared",
}
_LINEAR_ACTIVATION = utils.get_activation_fn("linear").__code__  # stock makes a new lambda for each layer


def training_rate(dropout: FairseqDropout) -> float:
    return float(dropout.p)


def present_rate(dropout: FairseqDropout) -> float:
    return float(dropout.p) if dropout.training or dropout.apply_during_inference else 0.0


def describe_side(
    bind: Bind, owner: Any, layers: Sequence[Any], rate: Rate, length: int | None, final_norm: Any, first_layer: int = 0
) -> Side:
    """Layers of an encoder or a decoder, after its embedding for `length` tokens unless that is None."""
    stack = describe_layers(bind, layers, rate, final_norm)._replace(first_layer=first_layer)
    if any(hasattr(layer, "precheckpoint_forward") for layer in layers):
        offload = offload_to_host(layers[0].fc1.weight.device) if any(map(offloads, layers)) else None
        stack = stack._replace(recompute=True, offload=offload)
    if length is None:
        return Side(None, stack)
    return Side(describe_embedding(bind, owner, rate, position_table(owner, length)), stack, owner.padding_idx + 1)


def describe_layers(bind: Bind, layers: Sequence[Any], rate: Rate, final_norm: Any = None) -> Stack:
    """Layers that all put their norms on the same side. The keys and values of the source are one product."""
    described, memory = [], []
    for layer in layers:
        sublayers: list[Sublayer] = [describe_self_attention(bind, layer, rate)]
        if (attention := getattr(layer, "encoder_attn", None)) is not None:
            sublayers.append(describe_cross_attention(bind, layer, rate))
            memory += [attention.k_proj, attention.v_proj]
        described.append((*sublayers, describe_feed_forward(bind, layer, rate)))
    return Stack(
        with_kv_starts(described),
        layers[0].normalize_before,
        norm(bind, final_norm),
        linear(bind, *memory) if memory else None,
    )


def describe_self_attention(bind: Bind, layer: Any, rate: Rate) -> Sublayer:
    attention = layer.self_attn
    if isinstance(attention, GatedLinearAttention):
        branch = describe_branch(bind, attention)
        return LinearSelfAttention(branch, norm(bind, layer.self_attn_layer_norm), rate(layer.dropout_module))
    return SelfAttention(
        linear(bind, attention.q_proj, attention.k_proj, attention.v_proj),
        linear(bind, attention.out_proj),
        Heads(attention.num_heads, attention.head_dim),
        norm(bind, layer.self_attn_layer_norm),
        rate(layer.dropout_module),
        rate(attention.dropout_module),
    )


def describe_cross_attention(bind: Bind, layer: Any, rate: Rate) -> CrossAttention:
    attention = layer.encoder_attn
    return CrossAttention(
        linear(bind, attention.q_proj),
        linear(bind, attention.out_proj),
        Heads(attention.num_heads, attention.head_dim),
        norm(bind, layer.encoder_attn_layer_norm),
        rate(layer.dropout_module),
        rate(attention.dropout_module),
    )


def describe_feed_forward(bind: Bind, layer: Any, rate: Rate) -> FeedForward:
    return FeedForward(
        linear(bind, layer.fc1),
        linear(bind, layer.fc2),
        str(activation_name(layer)),
        norm(bind, layer.final_layer_norm),
        rate(layer.dropout_module),
        rate(layer.activation_dropout_module),
    )


def describe_embedding(bind: Bind, owner: Any, rate: Rate, positions: torch.Tensor | None) -> Embedding:
    """That of an encoder or a decoder, with `positions` from `position_table`."""
    tokens = owner.embed_tokens
    return Embedding(
        bind(tokens.weight),
        bind(positions),
        float(owner.embed_scale),
        tokens.padding_idx,
        norm(bind, owner.layernorm_embedding),
        rate(owner.dropout_module),
        tokens.padding_idx,
    )


def position_table(owner: Any, length: int) -> torch.Tensor | None:
    """Its row `padding_idx + 1` is the first token's. Sinusoids are made for `length` tokens."""
    module = owner.embed_positions
    if not isinstance(module, SinusoidalPositionalEmbedding):
        return None if module is None else module.weight
    rows = module.padding_idx + 1 + length
    if module.weights is None or len(module.weights) < rows:
        module.weights = module.get_embedding(rows, module.embedding_dim, module.padding_idx)
    module.weights = module.weights.to(owner.embed_tokens.weight)  # as stock's forward does
    return module.weights[:rows]


def layers_of(owner: Any) -> list[Any]:
    """Every layer of an encoder or a decoder. Iterating over them would apply LayerDrop, and draw random numbers."""
    return list(children(layer_list(owner)).values())


def layer_list(owner: Any) -> torch.nn.ModuleList:
    return owner.transformer_layers if isinstance(owner, S2TTransformerEncoder) else owner.layers


def choose_layers(owner: Any) -> list[bool] | None:
    """LayerDrop's choice, from stock's own draws. None if it is off."""
    layers = layer_list(owner)
    if not (isinstance(layers, LayerDropModuleList) and layers.p and layers.training):
        return None
    chosen = set(map(id, layers))
    return [id(layer) in chosen for layer in layers_of(owner)]


def offloads(layer: torch.nn.Module) -> bool:
    """Whether stock's `checkpoint_wrapper` has this layer move its inputs to the host."""
    return hasattr(layer, "precheckpoint_forward") and bool(layer.forward.args[1])  # type: ignore[attr-defined]


def activation_name(layer: Any) -> str | None:
    function = layer.activation_fn
    return "linear" if getattr(function, "__code__", None) is _LINEAR_ACTIVATION else _ACTIVATIONS.get(function)
