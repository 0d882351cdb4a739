"""Bias, activation and dropout in one pass: `y = dropout(activation(x + bias))`.

Where it is gated, `x + bias` has two halves `(a | b)`, and `y = dropout(activation(a) * b)`.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.column_sum import (
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_THREADS,
    add_partials,
    resident_tile_grid,
    write_partials,
)
from lsaccel.ops.contract import (
    CHUNK,
    NO_DROPOUT,
    Backend,
    Call,
    Dropout,
    Int,
    Out,
    Parameter,
    Tensor,
    ceil_div,
    expect,
    kernel,
    value_of,
    wide,
)
from lsaccel.ops.random import dropout_factors, keep_scale

# In the order of `Activation` in rowwise/activations.cuh.
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "relu_squared", "linear")
_FORWARD_ROWS = 4
_MOST_GRID_ROWS = 65535


def activation_forward(
    backend: Backend,
    x: Tensor,
    bias: Parameter | None,
    activation: str,
    dropout: Dropout = NO_DROPOUT,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `y` and what the backward pass needs. It may overwrite `x`, `[rows, width]`.

    Plain ReLU needs one bit an element, whether the gradient passes; the others need `x`.
    """
    (rows, columns), dtype = backend.shape(x), backend.dtype(x)
    expect(backend, "bias", value_of(bias), (columns,), dtype)
    if gated and columns % 2:
        raise ValueError(f"a gated activation needs an even number of columns, but got {columns}")
    width, bitmask = columns // 2 if gated else columns, activation == "relu" and not gated
    y, *passed = backend.run(
        Call(
            _kernel("activation_forward", dtype, width, activation, gated),
            (
                ceil_div(width, TILE_COLUMNS),
                backend.minimum(ceil_div(rows, TILE_ROWS * _FORWARD_ROWS), _MOST_GRID_ROWS),
            ),
            TILE_THREADS,
            (
                x,
                value_of(bias),
                Out((rows, width), dtype, x if bitmask else None),
                Out((rows, ceil_div(width, CHUNK)), "uint8") if bitmask else None,
                Int(rows),
                *dropout.args(),
            ),
            functools.partial(forward_reference, activation, gated),
        )
    )
    return y, passed[0] if bitmask else x


def activation_backward(
    backend: Backend,
    d_y: Tensor,
    saved: Tensor,
    bias: Parameter | None,
    activation: str,
    dropout: Dropout = NO_DROPOUT,
    gated: bool = False,
) -> Tensor:
    """Returns the gradient of `x`, which may overwrite `d_y`, and adds to that of `bias`."""
    (rows, width), dtype = backend.shape(d_y), backend.dtype(d_y)
    grid = resident_tile_grid(backend, rows, width)
    columns = 2 * width if gated else width
    x, passed = (None, saved) if activation == "relu" and not gated else (saved, None)
    expect(backend, "the saved input", x, (rows, columns), dtype)
    expect(backend, "the saved bitmask", passed, (rows, ceil_div(width, CHUNK)), "uint8")
    d_x, partials = backend.run(
        Call(
            _kernel("activation_backward", dtype, width, activation, gated),
            grid,
            TILE_THREADS,
            (
                d_y,
                x,
                passed,
                value_of(bias),
                Out((rows, columns), dtype, None if gated else d_y),
                Out((grid[1], columns), wide(dtype)),
                Int(rows),
                *dropout.args(),
            ),
            functools.partial(backward_reference, activation, gated),
        )
    )
    add_partials(backend, partials, [bias])
    return d_x


def _kernel(entry: str, dtype: str, width: int, activation: str, gated: bool) -> Kernel:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, but is {activation!r}")
    index = ACTIVATIONS.index(activation)
    return kernel(
        "rowwise/activation.cu",
        entry,
        dtype,
        WIDTH=width,
        ACTIVATION=index,
        GATED=int(gated),
        FORWARD_ROWS=_FORWARD_ROWS,
    )


def value_and_slope(activation: str, x: Any) -> tuple[Any, Any]:
    if activation == "gelu":
        from scipy.special import ndtr

        below = ndtr(x)
        return x * below, below + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    if activation == "gelu_tanh":
        a, b = math.sqrt(2 / math.pi), 0.044715
        t = np.tanh(a * (x + b * x * x * x))
        return 0.5 * x * (1 + t), 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * a * (1 + 3 * b * x * x)
    if activation == "silu":
        sigmoid = 0.5 + 0.5 * np.tanh(0.5 * x)
        return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
    if activation == "tanh":
        t = np.tanh(x)
        return t, 1 - t * t
    if activation == "linear":
        return x, 1.0
    positive = np.maximum(x, 0)
    return (positive, x > 0) if activation == "relu" else (positive * positive, 2 * positive)


def forward_reference(
    activation: str, gated: bool, x: Any, bias: Any, y: Any, passed: Any, rows: int, seed: Any, site: int, rate: float
) -> None:
    x, width = x if bias is None else x + bias, y.shape[1]
    value, _ = value_and_slope(activation, x[:, :width])
    np.multiply(value * x[:, width:] if gated else value, dropout_factors(y, seed, site, rate), out=y)
    if passed is not None:
        passed[...] = np.packbits(y > 0, axis=1, bitorder="little")


def backward_reference(
    activation: str,
    gated: bool,
    d_y: Any,
    x: Any,
    passed: Any,
    bias: Any,
    d_x: Any,
    partials: Any,
    rows: int,
    seed: Any,
    site: int,
    rate: float,
) -> None:
    if passed is not None:
        np.multiply(d_y, np.unpackbits(passed, axis=1, count=d_y.shape[1], bitorder="little"), out=d_x)
        d_x *= keep_scale(rate)
    else:
        x, width = x if bias is None else x + bias, d_y.shape[1]
        value, slope = value_and_slope(activation, x[:, :width])
        d_y = d_y * dropout_factors(d_y, seed, site, rate)
        d_x[...] = np.hstack([d_y * slope * x[:, width:], d_y * value]) if gated else d_y * slope
    write_partials(partials, d_x)
