"""Reads `torch.nn`'s masks. The kernels express key padding and causality; any other mask is refused."""

from __future__ import annotations

import torch

from lsaccel.engine.backend import is_capturing
from lsaccel.engine.torch_private import assert_on_device

_HIDING = -9984.0  # -10,000 in bfloat16. Added to a score, this or less leaves a weight of exactly zero.
_ONLY_HIDING = "may hold only 0 and -inf (or -10,000 and less): the fused kernels add no bias to scores"


def hidden_by(mask: torch.Tensor | None, name: str) -> torch.Tensor | None:
    """True where a boolean or additive mask forbids attention."""
    if mask is None or mask.dtype == torch.bool:
        return mask
    hidden, clean = _split(mask, name)
    _require(clean, f"{name} {_ONLY_HIDING}")
    return hidden


def is_causal_mask(mask: torch.Tensor | None, is_causal: bool | None, length: int, name: str) -> bool | torch.Tensor:
    """Whether self-attention is causal. `is_causal=True` with no mask says so without reading the device.

    During a capture the host cannot read the mask, so the answer may be a tensor on the device.
    """
    if mask is None:
        return bool(is_causal)
    hidden, clean = _split(mask, name)
    if hidden.dim() not in (2, 3) or hidden.shape[-2:] != (length, length):
        raise ValueError(f"{name} must end in the shape {(length, length)}, but has {tuple(hidden.shape)}")
    future = torch.ones(length, length, dtype=torch.bool, device=hidden.device).triu_(1)
    causal = (hidden == future).all()
    known = causal if is_causal else causal | ~hidden.any()
    if not is_capturing(mask.device):
        clean, known, causal = torch.stack([clean, known, causal]).tolist()  # one wait for all three
    _require(clean, f"{name} {_ONLY_HIDING}")
    _require(known, f"{name} must be the causal mask: the fused kernels express no other")
    return True if is_causal else causal


def require_unmasked(mask: torch.Tensor | None, name: str) -> None:
    hidden = hidden_by(mask, name)
    if hidden is not None:
        _require(~hidden.any(), f"{name} is not supported by the fused kernels; use memory_key_padding_mask")


def require_indices(ids: torch.Tensor, valid: torch.Tensor, message: str) -> None:
    """As `torch.nn` does: an IndexError on the CPU, and on a GPU an assertion, which costs no synchronisation."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expected int32 or int64 indices, but got {ids.dtype}")
    if ids.is_cuda:
        assert_on_device(valid.all(), message)
    elif not valid.all():
        raise IndexError(f"{message}, but one is {int(ids[~valid][0])}")


def _split(mask: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """What the mask hides, and whether that is all that it does."""
    if mask.dtype == torch.bool:
        return mask, mask.new_ones(())
    if not mask.is_floating_point():
        raise TypeError(f"{name} must be a bool or float tensor, but is {mask.dtype}")
    if mask.requires_grad:
        raise ValueError(f"{name} needs a gradient, but the fused kernels add no bias to scores")
    hidden = mask <= _HIDING
    return hidden, (hidden | (mask == 0)).all()


def _require(condition: torch.Tensor | bool, message: str) -> None:
    if isinstance(condition, torch.Tensor) and is_capturing(condition.device):
        assert_on_device(condition, message)  # the host cannot read it now, so each replay checks it
    elif not condition:
        raise ValueError(message)
