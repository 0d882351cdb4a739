"""Describes `torch.nn`'s Transformer layers to the blocks, and refuses what the blocks would not run as written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lsaccel.blocks.attention import CrossAttention, SelfAttention
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.engine.weights import Bind, linear, norm
from lsaccel.ops.attention import Heads

_FUNCTIONS = {
    functional.relu: "relu",
    torch.relu: "relu",
    functional.gelu: "gelu",
    functional.silu: "silu",
    torch.tanh: "tanh",
}
_MODULES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh"}
_PARTS = {"linear": nn.Linear, "norm": nn.LayerNorm, "dropout": nn.Dropout, "attn": nn.MultiheadAttention}


def has_own_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks)


def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does just what `kind.forward` does."""
    return getattr(module.forward, "__func__", None) is kind.forward and not has_own_hooks(module)


def check_layer(layer: Any) -> None:
    """The fused layer reads its parts' weights and never calls them."""
    _activation_name(layer.activation)
    for name, part in layer.named_children():
        kind = next((kind for word, kind in _PARTS.items() if word in name), type(part))
        if not runs_as(part, kind):
            raise ValueError(
                f"a fused layer never calls its {name}, so that may have no hooks and no forward of its own"
            )
        if kind is nn.MultiheadAttention and (
            part.in_proj_weight is None or part.bias_k is not None or part.add_zero_attn
        ):
            raise ValueError(f"{name} has kdim, vdim, add_bias_kv or add_zero_attn, which fused layers do not support")


def describe_stack(layers: Sequence[Any], final_norm: nn.Module | None, bind: Bind) -> Stack:
    described = []
    key_values: list[tuple[Any, Any]] = []
    for layer in layers:
        check_layer(layer)
        own = layer.self_attn
        qkv = Linear(bind(own.in_proj_weight), bind(own.in_proj_bias))
        sublayers: list[Sublayer] = [SelfAttention(qkv, *_attention_tail(bind, own, layer.norm1, layer.dropout1))]
        last_norm, last_dropout = layer.norm2, layer.dropout2
        if isinstance(layer, nn.TransformerDecoderLayer):
            cross = layer.multihead_attn
            q_weight, kv_weight = _query_and_rest(cross.in_proj_weight)
            q_bias, kv_bias = _query_and_rest(cross.in_proj_bias)
            tail = _attention_tail(bind, cross, layer.norm2, layer.dropout2)
            start = sum(len(weight) for weight, _ in key_values)
            sublayers.append(CrossAttention(Linear(bind(q_weight), bind(q_bias)), *tail, kv_start=start))
            key_values.append((kv_weight, kv_bias))
            last_norm, last_dropout = layer.norm3, layer.dropout3
        products, activation = (
            (linear(bind, layer.linear1), linear(bind, layer.linear2)),
            _activation_name(layer.activation),
        )
        rates = _rate(last_dropout), _rate(layer.dropout)
        described.append([*sublayers, FeedForward(*products, activation, norm(bind, last_norm), *rates)])
    memory = Linear(*(bind(*tensors) for tensors in zip(*key_values, strict=True))) if key_values else None
    return Stack(described, layers[0].norm_first, norm(bind, final_norm), memory)


def _attention_tail(
    bind: Bind, attention: Any, layer_norm: Any, dropout: Any
) -> tuple[Linear, Heads, Any, float, float]:
    heads, inner_rate = Heads(attention.num_heads, attention.head_dim), attention.dropout if attention.training else 0.0
    return linear(bind, attention.out_proj), heads, norm(bind, layer_norm), _rate(dropout), inner_rate


def _query_and_rest(packed: torch.Tensor | None) -> Any:
    return (None, None) if packed is None else packed.split([len(packed) // 3, 2 * len(packed) // 3])


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _activation_name(activation: Any) -> str:
    if type(activation) is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    name = _MODULES.get(type(activation)) or _FUNCTIONS.get(activation)
    if name is None:
        raise ValueError(f"activation must be ReLU, GELU, SiLU or Tanh for a fused layer, but is {activation!r}")
    return name
