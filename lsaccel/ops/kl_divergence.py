"""The terms of a Kullback-Leibler divergence, `p * (log p - log_q)`, in fp32. `target` is log p or p."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lsaccel.ops.contract import CHUNK, Backend, Call, Int, Out, Tensor, ceil_div, expect, kernel

_THREADS = 256


def kl_terms_forward(backend: Backend, log_q: Tensor, target: Tensor, log_target: bool) -> Tensor:
    shape = tuple(backend.shape(target))
    expect(backend, "the log-probabilities", log_q, shape, "float32")
    args = (log_q, target, Out(shape, "float32"))
    return _run(backend, "kl_terms_forward", target, log_target, args, _forward_reference)[0]


def kl_terms_backward(
    backend: Backend, d_terms: Tensor, log_q: Tensor | None, target: Tensor, log_target: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `log_q` and, if that is given, of `target`. `d_terms` may lack the last dimension."""
    shape = tuple(backend.shape(target))
    run = 1 if len(backend.shape(d_terms)) == len(shape) else shape[-1]
    expect(backend, "the terms' gradient", d_terms, shape[: len(backend.shape(d_terms))], "float32")
    expect(backend, "the log-probabilities", log_q, shape, "float32")
    outputs = Out(shape, "float32"), None if log_q is None else Out(shape, "float32")
    args = (d_terms, log_q, target, *outputs, Int(run))
    d_log_q, *d_target = _run(backend, "kl_terms_backward", target, log_target, args, _backward_reference)
    return d_log_q, d_target[0] if d_target else None


def _run(
    backend: Backend, entry: str, target: Tensor, log_target: bool, args: Sequence[Any], reference: Callable[..., None]
) -> list[Tensor]:
    expect(backend, "the target", target, tuple(backend.shape(target)), "float32")
    count, reference = math.prod(backend.shape(target)), functools.partial(reference, log_target)
    variant = kernel("rowwise/kl_divergence.cu", entry, "float32", THREADS=_THREADS, LOG_TARGET=int(log_target))
    return backend.run(Call(variant, (ceil_div(count, _THREADS * CHUNK),), _THREADS, (*args, Int(count)), reference))


@np.errstate(invalid="ignore")
def _forward_reference(log_target: bool, log_q: Any, target: Any, terms: Any, count: int) -> None:
    p, log_p = (np.exp(target), target) if log_target else (target, np.log(np.where(target == 0, 1, target)))
    np.multiply(p, log_p - log_q, out=terms)


@np.errstate(invalid="ignore")
def _backward_reference(
    log_target: bool, d_terms: Any, log_q: Any, target: Any, d_log_q: Any, d_target: Any, run: int, count: int
) -> None:
    upstream = d_terms if d_terms.ndim == target.ndim else d_terms[..., None]
    np.multiply(-upstream, np.exp(target) if log_target else target, out=d_log_q)
    if d_target is not None and log_target:
        np.multiply(d_log_q, log_q - target - 1, out=d_target)
    elif d_target is not None:
        np.multiply(upstream, np.log(np.where(target == 0, np.nan, target)) - log_q + 1, out=d_target)
