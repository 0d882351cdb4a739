"""`ops.cross_entropy`'s backward pass before an FP8 product. The logits' gradient is never written in 16 bits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lsaccel.ops.contract import CHUNK, Backend, Int, Parameter, Tensor, expect
from lsaccel.ops.cross_entropy import Smoothing, backward_reference
from lsaccel.ops.fp8.cast import Factors, Source, cast, cast_kernel
from lsaccel.ops.fp8.formats import E5M2, exponent_for


def cast_loss_gradient(
    backend: Backend,
    d_loss: Tensor,
    logits: Tensor,
    targets: Tensor,
    results: Tensor,
    smoothing: Smoothing,
    ignore_index: int,
    weight: Tensor,
    bias: Parameter | None = None,
    first: int = 0,
) -> Factors:
    """For the logits that `weight` and `bias` made, from column `first` on. It adds to the gradient of `bias`.

    `d_loss` is an fp32 scalar.
    """
    (rows, vocabulary), dtype, width = backend.shape(logits), backend.dtype(logits), backend.shape(weight)[0]
    expect(backend, "the loss's gradient", d_loss, (), "float32")
    expect(backend, "targets", targets, (rows,), "int32")
    expect(backend, "the forward results", results, (4, rows), "float32")
    if first % CHUNK or vocabulary % CHUNK or not 0 <= first <= vocabulary - width:
        raise ValueError(f"columns {first} to {first + width} of {vocabulary} logits are not whole chunks")
    args = (d_loss, targets, results, Int(first), Int(vocabulary), Int(ignore_index), *map(float, smoothing))
    kernel, reference = cast_kernel("cross_entropy", "cast_loss_gradient", dtype), functools.partial(_reference, width)
    return cast(backend, Source(kernel, logits, args, reference, _guess, width), weight, gradient=True, bias=bias)[0]


def _reference(width: int, logits: Any, d_loss: Any, targets: Any, results: Any, first: int, *settings: Any) -> Any:
    d_logits = np.empty_like(logits)
    backward_reference(d_loss, logits, targets, results, d_logits, 0, *settings)
    return d_logits[:, first : first + width]


def _guess(logits: Any, d_loss: Any, *_: Any) -> int:
    return exponent_for(float(d_loss), E5M2.measured)
