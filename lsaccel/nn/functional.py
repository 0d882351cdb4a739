"""The fused ops as differentiable functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lsaccel.engine.backend import backend_for, draw_seed
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.params.binding import Weights
from lsaccel.engine.params.weights import compute_dtype
from lsaccel.engine.run.autograd import run_block
from lsaccel.engine.run.cross_entropy import cross_entropy as fused_cross_entropy
from lsaccel.nn.flash_attention import hand_over, should_hand_over
from lsaccel.nn.linear_attention import gated_linear_attention
from lsaccel.nn.masks import hidden_by, require_indices
from lsaccel.nn.tracing import untraced
from lsaccel.ops.attention import Heads, attention_backward, attention_forward
from lsaccel.ops.contract import NO_DROPOUT, Dropout
from lsaccel.ops.cross_entropy import Smoothing
from lsaccel.ops.dropout import apply_dropout
from lsaccel.ops.layer_norm import Norm, layer_norm_backward, layer_norm_forward
from lsaccel.ops.softmax import softmax_backward, softmax_forward

__all__ = ["attention", "cross_entropy", "dropout", "gated_linear_attention", "layer_norm", "softmax"]


@untraced
def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True) -> torch.Tensor:
    """`torch.nn.functional.dropout`. The backward pass regenerates the mask rather than storing it."""
    _check_fraction("p", p)
    if not training or p == 0:
        return input
    backend, mask = backend_for(input), _mask(p, input)
    return run_block(
        lambda x, keep: (apply_dropout(backend, x, mask), ()),
        lambda d_y, saved: (apply_dropout(backend, d_y, mask),),
        Weights(),
        input,
    )


@untraced
def softmax(
    input: torch.Tensor, *, key_padding_mask: torch.Tensor | None = None, is_causal: bool = False
) -> torch.Tensor:
    """Softmax over the last dimension of `[batch, ..., queries, keys]` scores.

    `key_padding_mask`, `[batch, keys]`, is true at keys to leave out. A row with no key left gives zeros.
    """
    backend, hidden = backend_for(input), hidden_by(key_padding_mask, "key_padding_mask")
    padding = None if hidden is None else hidden.view(torch.uint8)

    def forward(x: torch.Tensor, keep: bool) -> tuple[torch.Tensor, Any]:
        y = softmax_forward(backend, x, padding, is_causal)
        return y, y

    return run_block(forward, lambda d_y, y: (softmax_backward(backend, d_y, y),), Weights(), input)


@untraced
def layer_norm(
    input: torch.Tensor,
    normalized_shape: int | Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`torch.nn.functional.layer_norm`. The result has the input's type, under autocast too."""
    shape = torch.Size([normalized_shape] if isinstance(normalized_shape, int) else normalized_shape)
    if input.shape[-len(shape) :] != shape or not shape.numel():
        raise ValueError(f"the input's shape {tuple(input.shape)} does not end in a non-empty {tuple(shape)}")
    backend, weights = backend_for(input), Weights(input.dtype)
    gamma, beta = (None if vector is None else weights(vector.flatten()) for vector in (weight, bias))
    norm = Norm(gamma, beta, eps)

    def forward(x: torch.Tensor, keep: bool) -> tuple[torch.Tensor, Any]:
        y, _, statistics = layer_norm_forward(backend, x, norm)
        return y, (x, statistics)

    def backward(d_y: torch.Tensor, saved: Any) -> tuple[torch.Tensor]:
        return (layer_norm_backward(backend, d_y, saved[0], saved[1], norm)[0],)

    return run_block(forward, backward, weights, input.reshape(-1, shape.numel())).view(input.shape)


@untraced
def attention(
    query: torch.Tensor,
    key_value: torch.Tensor | None = None,
    *,
    key_padding_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
) -> torch.Tensor:
    """Scaled dot-product attention, giving `[batch, length, heads, size]`.

    For self-attention `query` is packed `[batch, length, 3, heads, size]`, and padded positions give zeros.
    For cross-attention it is `[batch, length, heads, size]` and `key_value` is `[batch, keys, 2, heads, size]`.
    Long unpadded sequences run on PyTorch's flash kernels, which are faster there.
    """
    _check_fraction("dropout_p", dropout_p)
    _check_attention(query, key_value, is_causal)
    batch, length, heads = query.shape[0], query.shape[1], Heads(*query.shape[-2:])
    padding, dtype = hidden_by(key_padding_mask, "key_padding_mask"), compute_dtype(query)
    query = query.flatten(2).to(dtype)
    if key_value is None:
        if padding is None and should_hand_over(query, heads, dropout_p, is_causal):
            return hand_over(query, heads, is_causal, dropout_p).unflatten(2, (heads.count, heads.size))
        packing = Packing.on_device(batch, length, query.device, padding)
        spans, inputs = packing.self_spans(query.device, is_causal), [packing.pack(query)]
    else:
        packing, source = (
            Packing.on_device(batch, length, query.device),
            Packing.on_device(batch, key_value.shape[1], query.device, padding),
        )
        spans, inputs = (
            packing.cross_spans(query.device, source),
            [packing.pack(query), source.pack(key_value.flatten(2).to(dtype))],
        )
    backend, mask = backend_for(query), _mask(dropout_p, query)

    def forward(q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, Any]:
        kv = None if key_value is None else rest[0]
        out, log_sum_exp = attention_forward(backend, q, kv, spans, heads, mask)
        return out, (q, kv, out, log_sum_exp)

    def backward(d_out: torch.Tensor, saved: Any) -> tuple[Any, ...]:
        q, kv, out, log_sum_exp = saved
        return attention_backward(backend, d_out, q, kv, out, log_sum_exp, spans, heads, mask)[: 1 if kv is None else 2]

    return packing.unpack(run_block(forward, backward, Weights(), *inputs)).unflatten(2, (heads.count, heads.size))


@untraced
def cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """`torch.nn.functional.cross_entropy` for class indices. The result is fp32 even for 16-bit logits."""
    _check_fraction("label_smoothing", label_smoothing)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    if logits.shape[:-1] != target.shape:
        raise ValueError(f"logits of shape {tuple(input.shape)} need class indices of shape {tuple(logits.shape[:-1])}")
    classes, scored = logits.shape[-1], target != ignore_index
    require_indices(target, ~scored | ((target >= 0) & (target < classes)), f"targets must lie in [0, {classes})")
    smoothing = Smoothing.over_all(label_smoothing, classes)
    losses = fused_cross_entropy(logits.reshape(-1, classes), target.reshape(-1), smoothing, ignore_index).loss
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / scored.sum()


def _mask(rate: float, like: torch.Tensor) -> Dropout:
    return Dropout(rate, draw_seed(like.device)) if rate else NO_DROPOUT


def _check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, but is {value}")


def _check_attention(query: torch.Tensor, key_value: torch.Tensor | None, is_causal: bool) -> None:
    if key_value is None:
        if query.dim() != 5 or query.shape[2] != 3:
            raise ValueError(f"self-attention takes [batch, length, 3, heads, size], but got {tuple(query.shape)}")
    elif query.dim() != 4 or key_value.shape[:1] + key_value.shape[2:] != (len(query), 2, *query.shape[2:]):
        raise ValueError(
            "cross-attention takes [batch, length, heads, size] and [batch, keys, 2, heads, size], "
            f"but got {tuple(query.shape)} and {tuple(key_value.shape)}"
        )
    elif is_causal:
        raise ValueError("is_causal applies to self-attention only")
