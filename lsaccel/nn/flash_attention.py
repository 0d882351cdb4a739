"""Hands long sequences of equal length to PyTorch's flash or cuDNN attention.

Arithmetic sets the time there, and on Hopper cuDNN has faster matrix instructions than the fused kernels use.
Its backward pass may add with atomics, and its dropout draws from PyTorch's generator.
"""

from __future__ import annotations

import torch
from torch.nn import functional

from lsaccel.ops.attention import Heads
from lsaccel.ops.attention.launch import TENSOR_CORE_HEAD_SIZES

# The most keys a query for which the fused kernels win, on Hopper. Dropout slows PyTorch's more than them.
_MOST_KEYS_WITH_DROPOUT = 1024
_MOST_KEYS = 160
_MOST_KEYS_WITHOUT_TENSOR_CORES = 32


def should_hand_over(qkv: torch.Tensor, heads: Heads, dropout: float = 0.0, causal: bool = False) -> bool:
    """Whether `hand_over` beats the fused kernels on `qkv [batch, length, 3 * width]`, in linear memory."""
    if not qkv.is_cuda or heads.size % 8 or heads.size > 256 or dropout >= 1.0 or not qkv.numel():
        return False
    if not (torch.backends.cuda.mem_efficient_sdp_enabled() or torch.backends.cuda.flash_sdp_enabled()):
        return False
    modern = torch.cuda.get_device_capability(qkv.device) >= (8, 0)
    if qkv.dtype not in (torch.float32, torch.float16, *([torch.bfloat16] if modern else [])):
        return False
    if modern and qkv.dtype != torch.float32 and heads.size in TENSOR_CORE_HEAD_SIZES:
        keys = qkv.shape[1] / 2 if causal else qkv.shape[1]
        return keys > (_MOST_KEYS_WITH_DROPOUT if dropout else _MOST_KEYS)
    return qkv.shape[1] > _MOST_KEYS_WITHOUT_TENSOR_CORES


def hand_over(qkv: torch.Tensor, heads: Heads, causal: bool = False, dropout: float = 0.0) -> torch.Tensor:
    """Differentiable self-attention from `qkv [batch, length, 3 * width]` to `[batch, length, width]`."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(2, (3, heads.count, heads.size)).unbind(2))
    out = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
    return out.transpose(1, 2).flatten(2)
