"""Reads `torch.nn`'s masks. The kernels express key padding and causality; any other mask is refused."""

from __future__ import annotations

import torch


def hidden_by(mask: torch.Tensor | None, name: str) -> torch.Tensor | None:
    """True where a boolean or additive mask forbids attention."""
    if mask is None or mask.dtype == torch.bool:
        return mask
    if not mask.is_floating_point():
        raise TypeError(f"{name} must be a bool or float tensor, but is {mask.dtype}")
    hidden = mask == -torch.inf
    _require((hidden | (mask == 0)).all(), f"{name} may hold only 0 and -inf: the fused kernels add no bias to scores")
    return hidden


def is_causal_mask(mask: torch.Tensor | None, is_causal: bool | None, length: int, name: str) -> bool:
    """Whether self-attention is causal. `is_causal=True` with no mask says so without reading the device."""
    hidden = hidden_by(mask, name)
    if hidden is None:
        return bool(is_causal)
    if hidden.dim() not in (2, 3) or hidden.shape[-2:] != (length, length):
        raise ValueError(f"{name} must end in the shape {(length, length)}, but has {tuple(hidden.shape)}")
    if not is_causal and not _capturing(hidden) and not hidden.any():
        return False
    future = torch.ones(length, length, dtype=torch.bool, device=hidden.device).triu(1)
    _require((hidden == future).all(), f"{name} must be the causal mask: the fused kernels express no other")
    return True


def require_unmasked(mask: torch.Tensor | None, name: str) -> None:
    hidden = hidden_by(mask, name)
    if hidden is not None:
        _require(~hidden.any(), f"{name} is not supported by the fused kernels; use memory_key_padding_mask")


def require_indices(ids: torch.Tensor, valid: torch.Tensor, message: str) -> None:
    """As `torch.nn` does: an IndexError on the CPU, and on a GPU an assertion, which costs no synchronisation."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expected int32 or int64 indices, but got {ids.dtype}")
    if ids.is_cuda:
        torch._assert_async(valid.all(), message)
    elif not valid.all():
        raise IndexError(f"{message}, but one is {int(ids[~valid][0])}")


def _capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _require(condition: torch.Tensor, message: str) -> None:
    if _capturing(condition):  # the host cannot read it now, so each replay checks it
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
