"""Describes `torch.nn`'s Transformer layers to the blocks, and refuses what the blocks would not run as written."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import transformer as torch_transformer

from lsaccel.blocks.attention import CrossAttention, SelfAttention, with_kv_starts
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Side
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.provenance import change_in_members
from lsaccel.engine.checks.snapshot import has_own_hooks
from lsaccel.engine.params.weights import Bind, Slice, linear, norm
from lsaccel.ops.attention import Heads

_FUNCTIONS = {
    functional.relu: "relu",
    torch.relu: "relu",
    functional.gelu: "gelu",
    functional.silu: "silu",
    torch.tanh: "tanh",
}
_MODULES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh"}
_CHILDREN: dict[str, type[nn.Module]] = {
    **dict.fromkeys(("self_attn", "multihead_attn"), nn.MultiheadAttention),
    **dict.fromkeys(("linear1", "linear2"), nn.Linear),
    **dict.fromkeys(("norm1", "norm2", "norm3"), nn.LayerNorm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2", "dropout3"), nn.Dropout),
}
_METHODS = ("_sa_block", "_mha_block", "_ff_block")  # what torch's layers call, and subclasses often override


def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does just what `kind.forward` was written to do."""
    patched = change_in_members("torch", kind, ["forward"])
    own = getattr(module.forward, "__func__", None) is kind.forward and not patched
    return own and not has_own_hooks(module)


def check_layer(layer: Any) -> None:
    """The fused layer reads its children's weights, and calls neither them nor its own methods."""
    _activation_name(layer.activation)
    stock = nn.TransformerDecoderLayer if isinstance(layer, nn.TransformerDecoderLayer) else nn.TransformerEncoderLayer
    if change_in_members("torch", stock, ["forward"]):
        raise Obstacle(f"a fused layer never calls {stock.__name__}.forward, which was patched")
    for name in _METHODS:
        if hasattr(layer, name) and getattr(getattr(layer, name), "__globals__", None) is not vars(torch_transformer):
            raise Obstacle(
                f"a fused layer never calls its {name}, which {type(layer).__name__} overrides; "
                "derive the class from torch.nn's layer instead, and it will run as written"
            )
    for name, child in layer.named_children():
        kind = type(child) if name == "activation" else _CHILDREN.get(name)
        if kind is not None and not runs_as(child, kind):
            raise Obstacle(f"a fused layer never calls its {name}, so that may have no hooks and no forward of its own")
        if kind is nn.MultiheadAttention and (
            child.in_proj_weight is None or child.bias_k is not None or child.add_zero_attn
        ):
            raise Obstacle(f"{name} has kdim, vdim, add_bias_kv or add_zero_attn, which fused layers do not support")


def dropping_modules(layers: Sequence[Any]) -> list[nn.Module]:
    """The modules whose training mode turns a dropout on."""
    kinds = nn.Dropout, nn.MultiheadAttention
    return [child for layer in layers for name, child in layer.named_children() if _CHILDREN.get(name) in kinds]


def describe_layers(
    layers: Sequence[Any], final_norm: nn.Module | None, without_dropout: Collection[nn.Module], bind: Bind
) -> Side:
    """`without_dropout` names those of the `dropping_modules` that are to drop nothing."""

    def rate(module: Any) -> float:
        return 0.0 if module in without_dropout else module.p if isinstance(module, nn.Dropout) else module.dropout

    def tail(attention: Any, layer_norm: Any, dropout: Any) -> tuple[Linear, Heads, Any, float, float]:
        heads = Heads(attention.num_heads, attention.head_dim)
        return linear(bind, attention.out_proj), heads, norm(bind, layer_norm), rate(dropout), rate(attention)

    described = []
    key_values: list[tuple[Any, Any]] = []
    for layer in layers:
        own = layer.self_attn
        qkv = Linear(bind(own.in_proj_weight), bind(own.in_proj_bias))
        sublayers: list[Sublayer] = [SelfAttention(qkv, *tail(own, layer.norm1, layer.dropout1))]
        last_norm, last_dropout = layer.norm2, layer.dropout2
        if isinstance(layer, nn.TransformerDecoderLayer):
            cross = layer.multihead_attn
            q_weight, kv_weight = _query_and_rest(cross.in_proj_weight)
            q_bias, kv_bias = _query_and_rest(cross.in_proj_bias)
            query = Linear(bind(q_weight), bind(q_bias))
            sublayers.append(CrossAttention(query, *tail(cross, layer.norm2, layer.dropout2)))
            key_values.append((kv_weight, kv_bias))
            last_norm, last_dropout = layer.norm3, layer.dropout3
        products = linear(bind, layer.linear1), linear(bind, layer.linear2)
        activation, rates = _activation_name(layer.activation), (rate(last_dropout), rate(layer.dropout))
        described.append([*sublayers, FeedForward(*products, activation, norm(bind, last_norm), *rates)])
    memory = Linear(*(bind(*tensors) for tensors in zip(*key_values, strict=True))) if key_values else None
    return Side(None, Stack(with_kv_starts(described), layers[0].norm_first, norm(bind, final_norm), memory))


def _query_and_rest(packed: torch.Tensor | None) -> tuple[Slice | None, Slice | None]:
    if packed is None:
        return None, None
    return Slice(packed, 0, len(packed) // 3), Slice(packed, len(packed) // 3, len(packed))


def _activation_name(activation: Any) -> str:
    if type(activation) is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    name = _MODULES.get(type(activation)) or _FUNCTIONS.get(activation)
    if name is None:
        raise Obstacle(f"activation must be ReLU, GELU, SiLU or Tanh for a fused layer, but is {activation!r}")
    return name
