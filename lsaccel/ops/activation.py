"""Bias, activation and dropout in one pass: `y = dropout(activation(x + bias))`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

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

# In the order of `Activation` in rowwise/activation.cu.
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "relu_squared", "linear")
_FORWARD_ROWS = 4
_MOST_GRID_ROWS = 65535


def activation_forward(
    backend: Backend, x: Tensor, bias: Parameter | None, activation: str, dropout: Dropout = NO_DROPOUT
) -> tuple[Tensor, Tensor]:
    """Returns `y` and what the backward pass needs. It may overwrite `x`, `[rows, width]`.

    ReLU needs one bit an element, whether the gradient passes; the others need `x`.
    """
    (rows, width), dtype = backend.shape(x), backend.dtype(x)
    expect(backend, "bias", value_of(bias), (width,), dtype)
    gated = activation == "relu"
    y, *gates = backend.run(
        Call(
            _kernel("activation_forward", dtype, width, activation),
            (
                ceil_div(width, TILE_COLUMNS),
                backend.minimum(ceil_div(rows, TILE_ROWS * _FORWARD_ROWS), _MOST_GRID_ROWS),
            ),
            TILE_THREADS,
            (
                x,
                value_of(bias),
                Out((rows, width), dtype, x if gated else None),
                Out((rows, ceil_div(width, CHUNK)), "uint8") if gated else None,
                Int(rows),
                *dropout.args(),
            ),
            functools.partial(_forward_reference, activation),
        )
    )
    return y, gates[0] if gated else x


def activation_backward(
    backend: Backend, d_y: Tensor, saved: Tensor, bias: Parameter | None, activation: str, dropout: Dropout = NO_DROPOUT
) -> Tensor:
    """Returns the gradient of `x`, which may overwrite `d_y`, and adds to that of `bias`."""
    (rows, width), dtype = backend.shape(d_y), backend.dtype(d_y)
    grid = resident_tile_grid(backend, rows, width)
    x, gates = (None, saved) if activation == "relu" else (saved, None)
    expect(backend, "the saved input", x, (rows, width), dtype)
    expect(backend, "the saved gates", gates, (rows, ceil_div(width, CHUNK)), "uint8")
    d_x, partials = backend.run(
        Call(
            _kernel("activation_backward", dtype, width, activation),
            grid,
            TILE_THREADS,
            (
                d_y,
                x,
                gates,
                value_of(bias),
                Out((rows, width), dtype, d_y),
                Out((grid[1], width), wide(dtype)),
                Int(rows),
                *dropout.args(),
            ),
            functools.partial(_backward_reference, activation),
        )
    )
    add_partials(backend, partials, [bias])
    return d_x


def _kernel(entry: str, dtype: str, width: int, activation: str) -> Any:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, but is {activation!r}")
    index = ACTIVATIONS.index(activation)
    return kernel("rowwise/activation.cu", entry, dtype, WIDTH=width, ACTIVATION=index, FORWARD_ROWS=_FORWARD_ROWS)


def _value_and_slope(activation: str, x: Any) -> tuple[Any, Any]:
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
    return (positive, None) if activation == "relu" else (positive * positive, 2 * positive)


def _forward_reference(
    activation: str, x: Any, bias: Any, y: Any, gates: Any, rows: int, seed: Any, site: int, rate: float
) -> None:
    value, _ = _value_and_slope(activation, x if bias is None else x + bias)
    np.multiply(value, dropout_factors(x, seed, site, rate), out=y)
    if gates is not None:
        gates[...] = np.packbits(y > 0, axis=1, bitorder="little")


def _backward_reference(
    activation: str,
    d_y: Any,
    x: Any,
    gates: Any,
    bias: Any,
    d_x: Any,
    partials: Any,
    rows: int,
    seed: Any,
    site: int,
    rate: float,
) -> None:
    if gates is not None:
        np.multiply(d_y, np.unpackbits(gates, axis=1, count=d_y.shape[1], bitorder="little"), out=d_x)
        d_x *= keep_scale(rate)
    else:
        _, slope = _value_and_slope(activation, x if bias is None else x + bias)
        d_x[...] = d_y * slope * dropout_factors(d_y, seed, site, rate)
    write_partials(partials, d_x)
