"""The last step of each of `ops.layer_norm`'s passes, for an FP8 product. Its result is never written in 16 bits."""

from __future__ import annotations

from typing import Any

from lsaccel.ops.contract import Backend, Dropout, Tensor, value_of
from lsaccel.ops.fp8.cast import Source, cast_kernel, sampled_exponent
from lsaccel.ops.fp8.formats import E4M3
from lsaccel.ops.layer_norm import Norm
from lsaccel.ops.random import dropout_factors


def normed_source(backend: Backend, total: Tensor, statistics: Tensor, norm: Norm) -> Source:
    """The `output` that `layer_norm_forward` leaves out with `deferred`."""
    args = statistics, value_of(norm.weight), value_of(norm.bias)
    return Source(cast_kernel("layer_norm", "cast_normed", backend.dtype(total)), total, args, _normed, _guess)


def dropped_source(backend: Backend, d_total: Tensor, dropout: Dropout) -> Source:
    """The gradient of `x` that `layer_norm_backward` leaves out with `deferred`."""
    return Source(cast_kernel("layer_norm", "cast_dropped", backend.dtype(d_total)), d_total, dropout.args(), _dropped)


def _normed(total: Any, statistics: Any, gamma: Any, beta: Any) -> Any:
    standard = (total - statistics[:, :1]) * statistics[:, 1:]
    return standard * (1 if gamma is None else gamma) + (0 if beta is None else beta)


def _guess(*args: Any) -> int:
    return sampled_exponent(E4M3, _normed(*args))


def _dropped(d_total: Any, seed: Any, site: int, rate: float) -> Any:
    return d_total * dropout_factors(d_total, seed, site, rate)
