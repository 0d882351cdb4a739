"""Gated linear attention (Yang et al., 2024), as a function and as a module."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from lsaccel.blocks.linear_attention import Branch, Gate
from lsaccel.engine.backend import backend_for
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.checks.snapshot import alteration, snapshot
from lsaccel.engine.params.binding import Weights
from lsaccel.engine.params.weights import Bind, autocast_dtype, compute_dtype, linear
from lsaccel.engine.run.autograd import run_block
from lsaccel.nn.masks import hidden_by
from lsaccel.nn.tracing import untraced
from lsaccel.ops.linear_attention import (
    Columns,
    LinearHeads,
    Operands,
    linear_attention_backward,
    linear_attention_forward,
)
from lsaccel.ops.linear_attention.gated_norm import HeadNorm

_GATE_RANK = 16
_GATE_SCALE = 1 / 16


@untraced
def gated_linear_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    *,
    key_padding_mask: torch.Tensor | None = None,
    reverse_log_decay: torch.Tensor | None = None,
) -> torch.Tensor:
    """`S_t = diag(exp(log_decay_t)) S_{t-1} + key_t^T value_t`, and `out_t = query_t S_t / sqrt(key size)`.

    Tensors are `[batch, length, heads, size]`; `value` and the result may have another size than the rest.
    Padded positions are skipped and give zeros. `reverse_log_decay` adds a second scan, from each sequence's end.
    """
    decays = {"log_decay": log_decay} | ({} if reverse_log_decay is None else {"reverse_log_decay": reverse_log_decay})
    _check_operands(query, value, {"key": key, **decays})
    dtype, backend = compute_dtype(query), backend_for(query)
    if {compute_dtype(key), compute_dtype(value)} != {dtype}:
        raise TypeError(f"query, key and value must have one type, but have {query.dtype}, {key.dtype}, {value.dtype}")
    heads = LinearHeads(query.shape[2], query.shape[3], value.shape[3])
    packing, spans = _rows_of(query, key_padding_mask)

    def operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *gates: torch.Tensor) -> list[Operands]:
        shared = Columns(q), Columns(k), Columns(v)
        return [Operands(*shared, each, heads, spans, reverse=index > 0) for index, each in enumerate(gates)]

    def forward(*arguments: Any) -> tuple[torch.Tensor | None, Any]:
        inputs, out, chunks = arguments[:-1], None, []
        for scan in operands(*inputs):
            out, own = linear_attention_forward(backend, scan, add_to=out)
            chunks.append(own)
        return out, (inputs, chunks)

    def backward(d_out: torch.Tensor, saved: Any) -> tuple[torch.Tensor, ...]:
        (inputs, chunks), gradients, d_decays = saved, None, []
        for scan, own in zip(operands(*inputs), chunks, strict=True):
            gradients, d_decay = linear_attention_backward(backend, d_out, scan, own, gradients, add=scan.reverse)
            d_decays.append(d_decay)
        return (*(gradients or ()), *d_decays)

    rows = [packing.pack(tensor.flatten(2).to(dtype)).contiguous() for tensor in (query, key, value, *decays.values())]
    return packing.unpack(run_block(forward, backward, Weights(), *rows)).unflatten(2, value.shape[2:])


class GatedRMSNorm(torch.nn.Module):
    """Holds the weight of the heads' norm. `forward` is called only when the layer runs module by module."""

    def __init__(self, size: int, eps: float, **factory: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(size, **factory))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(self, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normed = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + self.eps)
        return (normed * self.weight * torch.nn.functional.silu(gate)).to(x.dtype)


class GatedLinearAttention(torch.nn.Module):
    """Causal self-attention with a state of constant size, on `[batch, length, embed_dim]`.

    Its parameters have the names and shapes of flash-linear-attention's default layer. `key_dim` and `value_dim` are
    widths over all heads, by default half of `embed_dim` and all of it. `bidirectional` adds a scan from the end,
    with the gate `gk_proj_reverse`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int = 4,
        *,
        key_dim: int | None = None,
        value_dim: int | None = None,
        bidirectional: bool = False,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        key_dim = embed_dim // 2 if key_dim is None else key_dim
        value_dim = embed_dim if value_dim is None else value_dim
        if min(embed_dim, num_heads, key_dim, value_dim) < 1 or key_dim % num_heads or value_dim % num_heads:
            raise ValueError(f"{num_heads} heads must divide the keys' width, {key_dim}, and the values', {value_dim}")
        self.embed_dim, self.num_heads = embed_dim, num_heads

        def projection(inputs: int, outputs: int, bias: bool = False) -> torch.nn.Linear:
            return torch.nn.Linear(inputs, outputs, bias, device, dtype)

        def gate() -> torch.nn.Sequential:
            return torch.nn.Sequential(projection(embed_dim, _GATE_RANK), projection(_GATE_RANK, key_dim, bias=True))

        self.q_proj, self.k_proj = projection(embed_dim, key_dim), projection(embed_dim, key_dim)
        self.v_proj, self.g_proj = projection(embed_dim, value_dim), projection(embed_dim, value_dim)
        self.gk_proj, self.gk_proj_reverse = gate(), gate() if bidirectional else None
        self.o_proj = projection(value_dim, embed_dim)
        self.g_norm_swish_gate = GatedRMSNorm(value_dim // num_heads, eps, device=device, dtype=dtype)

    @untraced
    def forward(self, x: torch.Tensor, key_padding_mask: torch.Tensor | None = None) -> torch.Tensor:
        """`key_padding_mask`, `[batch, length]`, is true at positions to skip, which give zeros."""
        if x.dim() != 3 or x.shape[2] != self.embed_dim:
            raise ValueError(f"the input must be [batch, length, {self.embed_dim}], but is {tuple(x.shape)}")
        state = snapshot(self)
        if state.has_inner_hooks() or state.cached(module_obstacle):
            return _by_modules(self, x, hidden_by(key_padding_mask, "key_padding_mask"))
        weights = Weights(compute_dtype(x) if autocast_dtype(x.device) else None)
        backend, branch = backend_for(x), describe_branch(weights, self)
        packing, spans = _rows_of(x, key_padding_mask)
        rows = run_block(
            lambda rows, keep: branch.forward(backend, rows, spans),
            lambda d_rows, saved: (branch.backward(backend, d_rows, saved, spans),),
            weights,
            packing.pack(x.to(compute_dtype(x))).contiguous(),
        )
        return packing.unpack(rows)


def describe_branch(bind: Bind, layer: GatedLinearAttention) -> Branch:
    """For a layer without a `module_obstacle`."""
    count, norm = layer.num_heads, layer.g_norm_swish_gate
    return Branch(
        linear(bind, layer.q_proj, layer.k_proj, layer.v_proj, layer.g_proj),
        tuple(Gate(linear(bind, gate[0]), linear(bind, gate[1])) for gate in _gates(layer)),
        _GATE_SCALE,
        LinearHeads(count, layer.q_proj.out_features // count, layer.v_proj.out_features // count),
        HeadNorm(bind(norm.weight), norm.eps),
        linear(bind, layer.o_proj),
    )


def module_obstacle(layer: GatedLinearAttention) -> str | None:
    """A change to the layer's parts that the fused form would skip."""
    gates, projections = _gates(layer), [layer.q_proj, layer.k_proj, layer.v_proj, layer.g_proj, layer.o_proj]
    if any(type(gate) is not torch.nn.Sequential or len(gate) != 2 or "forward" in vars(gate) for gate in gates):
        return "a gate of its linear attention is not two projections"
    for part in itertools.chain([layer.g_norm_swish_gate], projections, *gates):
        kind = GatedRMSNorm if part is layer.g_norm_swish_gate else torch.nn.Linear
        if type(part) is not kind or alteration(part, "torch"):
            return f"a changed {type(part).__name__} stands in for {kind.__name__}"
    return "its linear attention has a bias" if any(part.bias is not None for part in projections) else None


def project(layer: GatedLinearAttention, x: torch.Tensor) -> list[torch.Tensor]:
    """The queries, keys, values, output gates and each direction's log-decays, from calls of the layer's modules."""
    parts = [part(x) for part in (layer.q_proj, layer.k_proj, layer.v_proj, layer.g_proj)]
    parts += [torch.nn.functional.logsigmoid(gate(x)) * _GATE_SCALE for gate in _gates(layer)]
    return [part.unflatten(-1, (layer.num_heads, -1)) for part in parts]


def _by_modules(layer: GatedLinearAttention, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
    """Hooks and replaced parts, such as LoRA's, all run; only the scan is fused."""

    def cleared(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if padding is None else tensor.masked_fill(padding[..., None], 0)

    query, key, value, gate, log_decay, *reverse = project(layer, cleared(x))
    attended = gated_linear_attention(
        query, key, value, log_decay, key_padding_mask=padding, reverse_log_decay=next(iter(reverse), None)
    )
    return cleared(layer.o_proj(layer.g_norm_swish_gate(attended, gate).flatten(2)))


def _gates(layer: GatedLinearAttention) -> list[torch.nn.Sequential]:
    return [gate for gate in (layer.gk_proj, layer.gk_proj_reverse) if gate is not None]


def _rows_of(x: torch.Tensor, key_padding_mask: torch.Tensor | None) -> tuple[Packing, torch.Tensor]:
    packing = Packing.on_device(x.shape[0], x.shape[1], x.device, hidden_by(key_padding_mask, "key_padding_mask"))
    return packing, packing.self_spans(x.device, causal=False).keys


def _check_operands(query: torch.Tensor, value: torch.Tensor, like_query: dict[str, torch.Tensor]) -> None:
    if query.dim() != 4 or value.dim() != 4 or value.shape[:3] != query.shape[:3]:
        raise ValueError(
            "query and value must be [batch, length, heads, size], and differ in size at most, "
            f"but are {tuple(query.shape)} and {tuple(value.shape)}"
        )
    for name, tensor in like_query.items():
        if tensor.shape != query.shape:
            raise ValueError(f"{name} must have the query's shape, {tuple(query.shape)}, but has {tuple(tensor.shape)}")
    for name, tensor in {"query": query, "value": value, **like_query}.items():
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must be a floating-point tensor, but is {tensor.dtype}")
