"""`ops.activation`'s gated form between two FP8 products. Its results are never written in 16 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lsaccel.ops.activation import ACTIVATIONS, backward_reference, forward_reference
from lsaccel.ops.contract import CHUNK, Backend, Dropout, Parameter, Tensor, expect, value_of
from lsaccel.ops.fp8.cast import Factors, Source, cast, cast_kernel, sampled_exponent
from lsaccel.ops.fp8.formats import E4M3, E5M2, Format


def cast_gated(
    backend: Backend, x: Tensor, bias: Parameter | None, activation: str, dropout: Dropout, weight: Tensor
) -> tuple[Factors, Tensor]:
    """As `cast_activation`, for an `x` whose second half multiplies the activated first."""
    columns = backend.shape(x)[1]
    source = _source(backend, "cast_gated", activation, E4M3, _forward_reference, x, (), bias, dropout)
    return cast(backend, source._replace(width=columns // 2), weight, gradient=False)[0], x


def cast_gated_gradient(
    backend: Backend, d_y: Tensor, x: Tensor, bias: Parameter | None, activation: str, dropout: Dropout, weight: Tensor
) -> Factors:
    """As `cast_activation_gradient`."""
    rows, columns = backend.shape(x)
    expect(backend, "the gradient", d_y, (rows, columns // 2), backend.dtype(x))
    source = _source(backend, "cast_gated_gradient", activation, E5M2, _backward_reference, x, (d_y,), bias, dropout)
    return cast(backend, source, weight, gradient=True, bias=bias)[0]


def _source(
    backend: Backend,
    entry: str,
    activation: str,
    format_: Format,
    reference: Callable[..., Any],
    x: Tensor,
    more: tuple[Tensor, ...],
    bias: Parameter | None,
    dropout: Dropout,
) -> Source:
    columns, dtype = backend.shape(x)[1], backend.dtype(x)
    expect(backend, "bias", value_of(bias), (columns,), dtype)
    if columns % (2 * CHUNK):
        raise ValueError(f"a gated activation in FP8 needs halves of whole chunks, but got {columns} columns")
    kernel = cast_kernel("gated_activation", entry, dtype, ACTIVATION=ACTIVATIONS.index(activation))
    compute = functools.partial(reference, activation)
    args = (*more, value_of(bias), *dropout.args())
    return Source(kernel, x, args, compute, lambda *args: sampled_exponent(format_, compute(*args)))


def _forward_reference(activation: str, x: Any, bias: Any, *dropout: Any) -> Any:
    y = np.empty((len(x), x.shape[1] // 2), x.dtype)
    forward_reference(activation, True, x, bias, y, None, len(x), *dropout)
    return y


def _backward_reference(activation: str, x: Any, d_y: Any, bias: Any, *dropout: Any) -> Any:
    d_x = np.empty_like(x)
    backward_reference(activation, True, d_y, x, None, bias, d_x, np.empty_like(x[:1]), len(x), *dropout)
    return d_x
