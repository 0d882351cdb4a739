"""PyTorch's fused attention on `[batch, length, width]` tensors, and the choice of its fastest backend."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lsaccel.bench.harness import timing

_FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_BACKENDS = {**_FUSED, "math": SDPBackend.MATH}
_TRIALS = 20


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int, dropout: float, causal: bool, backend: str
) -> torch.Tensor:
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    return _attention_on(q, k, v, dropout, causal, backend).transpose(1, 2).flatten(2)


def _attention_on(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, causal: bool, backend: str) -> Any:
    with sdpa_kernel(_BACKENDS[backend]):
        return functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)


def usable_backends(work: Callable[[str], Any]) -> list[str]:
    """The fused backends with which `work(backend)` runs, or else the unfused one."""
    usable = []
    for backend in _FUSED:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of why a backend does not apply
                work(backend)
            usable.append(backend)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError:
            continue
    return usable or ["math"]


def fastest_backend(work: Callable[[str], Any]) -> str:
    """By the best of many replays, which holds even while other workers set up on the same card."""

    def seconds(backend: str) -> float:
        return min(timing.stage_seconds(timing.recorded(functools.partial(work, backend)), _TRIALS)[0])

    usable = usable_backends(work)
    return min(usable, key=seconds) if len(usable) > 1 else usable[0]
