"""The last step of each of `ops.layer_norm`'s passes, for an FP8 product. Its result is never written in 16 bits."""

from __future__ import annotations

from typing import Any

from lsaccel.ops.contract import Backend, Dropout, Tensor
from lsaccel.ops.fp8.cast import Source, cast_kernel, sampled_exponent
from lsaccel.ops.fp8.formats import E4M3
from lsaccel.ops.layer_norm import Deferred, deferred_reference
from lsaccel.ops.random import dropout_factors


def normed_source(backend: Backend, normed: Deferred) -> Source:
    """The `output` that `layer_norm_forward` leaves out with `deferred`."""
    variant = cast_kernel("layer_norm", "cast_normed", backend.dtype(normed.total))
    return Source(variant, normed.total, normed.args(), deferred_reference, _guess)


def dropped_source(backend: Backend, d_total: Tensor, dropout: Dropout) -> Source:
    """The gradient of `x` that `layer_norm_backward` leaves out with `deferred`."""
    return Source(cast_kernel("layer_norm", "cast_dropped", backend.dtype(d_total)), d_total, dropout.args(), _dropped)


def _guess(*args: Any) -> int:
    return sampled_exponent(E4M3, deferred_reference(*args))


def _dropped(d_total: Any, seed: Any, site: int, rate: float) -> Any:
    return d_total * dropout_factors(d_total, seed, site, rate)
