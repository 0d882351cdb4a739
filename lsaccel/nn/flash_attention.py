"""Hands long sequences of equal length to PyTorch's flash or cuDNN attention.

Arithmetic sets the time there, and PyTorch's backward pass needs five products where the fused kernels need seven.
It saves those two by adding with atomics. Its dropout draws from PyTorch's generator.
"""

from __future__ import annotations

import torch
from torch.nn import functional

from lsaccel.ops.attention import Heads, are_long
from lsaccel.ops.attention.launch import has_pipeline, has_tensor_cores

# The most keys a query for which the fused kernels win, on Hopper. Dropout slows PyTorch's more than them.
_MOST_KEYS_WITH_DROPOUT = 1024
_MOST_KEYS = 160
_MOST_KEYS_WITHOUT_TENSOR_CORES = 32
_MOST_KEYS_IN_THE_PIPELINE = 2048  # of attention/hopper; with dropout it wins at any length


def should_hand_over(qkv: torch.Tensor, heads: Heads, dropout: float = 0.0, causal: bool = False) -> bool:
    """Whether `hand_over` beats the fused kernels on `qkv [batch, length, 3 * width]`, in linear memory."""
    if not qkv.is_cuda or heads.size % 8 or heads.size > 256 or dropout >= 1.0 or not qkv.numel():
        return False
    if not (torch.backends.cuda.mem_efficient_sdp_enabled() or torch.backends.cuda.flash_sdp_enabled()):
        return False
    major, minor = torch.cuda.get_device_capability(qkv.device)
    arch, dtype, length = 10 * major + minor, str(qkv.dtype).removeprefix("torch."), qkv.shape[1]
    if qkv.dtype not in (torch.float32, torch.float16, *([torch.bfloat16] if arch >= 80 else [])):
        return False
    keys = length / 2 if causal else length
    if has_pipeline(arch, dtype, heads.size) and are_long(length, length, causal):
        return not dropout and keys > _MOST_KEYS_IN_THE_PIPELINE
    if has_tensor_cores(arch, dtype, heads.size):
        return keys > (_MOST_KEYS_WITH_DROPOUT if dropout else _MOST_KEYS)
    return length > _MOST_KEYS_WITHOUT_TENSOR_CORES


def hand_over(qkv: torch.Tensor, heads: Heads, causal: bool = False, dropout: float = 0.0) -> torch.Tensor:
    """Differentiable self-attention from `qkv [batch, length, 3 * width]` to `[batch, length, width]`."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(2, (3, heads.count, heads.size)).unbind(2))
    out = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
    return out.transpose(1, 2).flatten(2)
