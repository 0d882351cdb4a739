"""`ops.activation` between two FP8 products. Its results are never written in 16 bits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.activation import ACTIVATIONS, value_and_slope
from lsaccel.ops.contract import CHUNK, Backend, Dropout, Out, Parameter, Tensor, expect, value_of
from lsaccel.ops.fp8.cast import Factors, Source, cast, cast_kernel, pitch_for
from lsaccel.ops.random import dropout_factors, keep_scale


def cast_activation(
    backend: Backend, x: Tensor, bias: Parameter | None, activation: str, dropout: Dropout, weight: Tensor
) -> tuple[Factors, Tensor]:
    """The factors of `dropout(activation(x + bias)) @ weight.T`, and what the backward pass needs."""
    (rows, width), dtype = backend.shape(x), backend.dtype(x)
    expect(backend, "bias", value_of(bias), (width,), dtype)
    passed = Out(_bitmask_shape(rows, width), "uint8") if activation == "relu" else None
    args, reference = (value_of(bias), passed, *dropout.args()), functools.partial(_forward_reference, activation)
    source = Source(_kernel("cast_activation", dtype, activation), x, args, reference)
    factors, made = cast(backend, source, weight, gradient=False)
    return factors, made[0] if made else x


def cast_activation_gradient(
    backend: Backend,
    d_y: Tensor,
    saved: Tensor,
    bias: Parameter | None,
    activation: str,
    dropout: Dropout,
    weight: Tensor,
) -> Factors:
    """The gradient of `x`, with the `weight` of the product that made `x`. It adds to the gradient of `bias`."""
    (rows, width), dtype = backend.shape(d_y), backend.dtype(d_y)
    x, passed = (None, saved) if activation == "relu" else (saved, None)
    expect(backend, "the saved input", x, (rows, width), dtype)
    expect(backend, "the saved bitmask", passed, _bitmask_shape(rows, width), "uint8")
    args, reference = (x, passed, value_of(bias), *dropout.args()), functools.partial(_backward_reference, activation)
    source = Source(_kernel("cast_activation_gradient", dtype, activation), d_y, args, reference)
    return cast(backend, source, weight, gradient=True, bias=bias)[0]


def _kernel(entry: str, dtype: str, activation: str) -> Kernel:
    return cast_kernel("activation", entry, dtype, ACTIVATION=ACTIVATIONS.index(activation))


def _bitmask_shape(rows: int, width: int) -> tuple[int, int, int]:
    return pitch_for(rows) // CHUNK, width // CHUNK, CHUNK


def _forward_reference(activation: str, x: Any, bias: Any, passed: Any, seed: Any, site: int, rate: float) -> Any:
    y = value_and_slope(activation, x if bias is None else x + bias)[0] * dropout_factors(x, seed, site, rate)
    if passed is not None:
        bits = np.packbits(np.pad(y > 0, ((0, pitch_for(len(y)) - len(y)), (0, 0))), axis=1, bitorder="little")
        passed[...] = bits.reshape(len(passed), CHUNK, -1).transpose(0, 2, 1)
    return y


def _backward_reference(
    activation: str, d_y: Any, x: Any, passed: Any, bias: Any, seed: Any, site: int, rate: float
) -> Any:
    if passed is not None:
        bits = passed.transpose(0, 2, 1).reshape(len(passed) * CHUNK, -1)[: len(d_y)]
        return d_y * np.unpackbits(bits, axis=1, bitorder="little") * np.float32(keep_scale(rate))
    slope = value_and_slope(activation, x if bias is None else x + bias)[1]
    return d_y * slope * dropout_factors(d_y, seed, site, rate)
