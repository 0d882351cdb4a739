"""PyTorch's fused attention on `[batch, length, width]` tensors, and the choice of its fastest backend."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lsaccel.bench.harness import timing

_FUSED = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
_FUSED["cudnn"] = SDPBackend.CUDNN_ATTENTION
_TRIALS = 20


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int, dropout: float, causal: bool, backend: str
) -> torch.Tensor:
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    with sdpa_kernel(_FUSED.get(backend, SDPBackend.MATH)):
        out = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
    return out.transpose(1, 2).flatten(2)


def usable_backends(work: Callable[[str], object]) -> list[str]:
    """The fused backends with which `work(backend)` runs, or else the unfused one."""
    usable = []
    for backend in _FUSED:
        try:
            work(backend)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError:  # the backend does not take this shape, type or card
            continue
        usable.append(backend)
    return usable or ["math"]


def fastest_backend(work: Callable[[str], object]) -> str:
    """By the best of many replays, since other workers warm up on the card meanwhile."""

    def seconds(backend: str) -> float:
        return min(timing.stage_seconds(timing.recorded(functools.partial(work, backend)), _TRIALS)[0])

    return min(usable_backends(work), key=seconds)
