"""The joint between two sublayers, in one pass:

    total = residual + dropout(x + bias)
    normed = LayerNorm(total), or RMSNorm(total)

Every part but `x` is optional, so this is also the plain LayerNorm.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.column_sum import add_partials, write_partials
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
from lsaccel.ops.random import dropout_factors

_FORWARD_CHUNKS = 2  # for each thread
_FORWARD_THREADS = 128
_BACKWARD_THREADS = 256
_BACKWARD_RESIDENT = 2  # blocks on a multiprocessor
_MOST_ROW_THREADS = 512
_NO_NORM = (None, None, None)


class Norm(NamedTuple):
    weight: Parameter | None
    bias: Parameter | None
    epsilon: float = 1e-5
    rms: bool = False  # RMSNorm: the mean is not subtracted
    headroom: int = (
        0  # `x`, `residual` and `total` are stored divided by two to this power, and their gradients are not
    )


class Normed(NamedTuple):
    output: Tensor  # `normed`, or `total` where there is no norm
    total: Tensor
    statistics: Tensor | None  # [rows, 2]: the mean and the reciprocal of the deviation


class Deferred(NamedTuple):
    """A norm's output that is never written, because each kernel that reads it applies the norm itself."""

    total: Tensor
    statistics: Tensor
    norm: Norm

    def args(self) -> tuple[Tensor | None, ...]:
        """What such a kernel takes besides `total`."""
        return self.statistics, value_of(self.norm.weight), value_of(self.norm.bias)


def layer_norm_forward(
    backend: Backend,
    x: Tensor,
    norm: Norm | None,
    *,
    bias: Parameter | None = None,
    residual: Tensor | Deferred | None = None,
    dropout: Dropout = NO_DROPOUT,
    deferred: bool = False,
) -> Normed:
    """All tensors are `[rows, width]`. With a residual, `total` may overwrite `x`.

    With `deferred`, `output` is `statistics`, and later kernels take a `Deferred`.
    """
    (rows, width), dtype = backend.shape(x), backend.dtype(x)
    gamma, beta = (None, None) if norm is None else (value_of(norm.weight), value_of(norm.bias))
    residual, *earlier = (residual.total, *residual.args()) if isinstance(residual, Deferred) else (residual, *_NO_NORM)
    expect(backend, "the residual", residual, (rows, width), dtype)
    for name, vector in (("bias", value_of(bias)), ("the norm's weight", gamma), ("the norm's bias", beta)):
        expect(backend, name, vector, (width,), dtype)
    changed = bias is not None or residual is not None or dropout.rate > 0
    rms, headroom = (False, 0) if norm is None else (norm.rms, norm.headroom)
    geometry = _geometry(dtype, width, rms, headroom, earlier[0] is not None)
    outputs = backend.run(
        Call(
            geometry.forward,
            (ceil_div(rows, geometry.forward_rows),),
            geometry.forward_threads,
            (
                *(x, value_of(bias), residual, gamma, beta),
                Out((rows, width), dtype, None if residual is None else x) if changed else None,
                None if norm is None or deferred else Out((rows, width), dtype),
                None if norm is None else Out((rows, 2), wide(dtype)),
                Int(rows),
                0.0 if norm is None else norm.epsilon / 4.0**headroom,
                *dropout.args(),
                *earlier,
            ),
            functools.partial(_forward_reference, rms, 2.0**-headroom),
        )
    )
    total = outputs[0] if changed else x
    return Normed(total, total, None) if norm is None else Normed(outputs[-1 if deferred else -2], total, outputs[-1])


def layer_norm_backward(
    backend: Backend,
    d_output: Tensor,
    total: Tensor | None,
    statistics: Tensor | None,
    norm: Norm | None,
    *,
    bias: Parameter | None = None,
    d_stream: Tensor | None = None,
    stream_is_normed: bool = False,
    dropout: Dropout = NO_DROPOUT,
    deferred: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and of `residual`, one tensor without dropout, and adds to the parameters'.

    `d_stream` comes down the residual stream, which left from `total` (pre-norm) or from `normed` (post-norm).
    With `deferred`, a later kernel applies dropout's mask, and both results are the gradient of `residual`.
    """
    (rows, width), dtype = backend.shape(d_output), backend.dtype(d_output)
    total = None if norm is None else total
    expect(backend, "the saved input", total, (rows, width), dtype)
    expect(backend, "the stream's gradient", d_stream, (rows, width), dtype)
    rms, headroom = (False, 0) if norm is None else (norm.rms, norm.headroom)
    geometry = _geometry(dtype, width, rms, headroom)
    blocks = backend.minimum(
        ceil_div(rows, geometry.backward_rows), backend.device.multiprocessors * _BACKWARD_RESIDENT
    )
    *gradients, partials = backend.run(
        Call(
            geometry.backward,
            (blocks,),
            geometry.backward_threads,
            (
                *(d_output, d_stream, total, statistics, None if norm is None else value_of(norm.weight)),
                Out((rows, width), dtype) if dropout.rate > 0 and not deferred else None,
                Out((rows, width), dtype),
                Out((blocks, 3 * width), wide(dtype)),
                Int(rows),
                Int(int(stream_is_normed)),
                *dropout.args(),
            ),
            functools.partial(_backward_reference, rms, 2.0**-headroom),
        )
    )
    add_partials(backend, partials, [None, None, bias] if norm is None else [norm.weight, norm.bias, bias])
    return gradients[0], gradients[-1]


class _Geometry(NamedTuple):
    forward: Kernel
    forward_rows: int
    forward_threads: int
    backward: Kernel
    backward_rows: int
    backward_threads: int


@functools.cache
def _geometry(dtype: str, width: int, rms: bool, headroom: int, deferred_residual: bool = False) -> _Geometry:
    def row_threads(chunks_each: int) -> int:
        return min(ceil_div(width, CHUNK * chunks_each * 32) * 32, _MOST_ROW_THREADS)

    forward_row, backward_row = row_threads(_FORWARD_CHUNKS), row_threads(1)
    forward_rows, backward_rows = max(1, _FORWARD_THREADS // forward_row), max(1, _BACKWARD_THREADS // backward_row)
    forward = kernel(
        "rowwise/layer_norm.cu",
        "layer_norm_forward",
        dtype,
        WIDTH=width,
        RMS=int(rms),
        HEADROOM=headroom,
        DEFERRED_RESIDUAL=int(deferred_residual),
        FORWARD_ROW_THREADS=forward_row,
        FORWARD_ROWS=forward_rows,
        BACKWARD_ROW_THREADS=backward_row,
        BACKWARD_ROWS=backward_rows,
        BACKWARD_RESIDENT=_BACKWARD_RESIDENT if backward_row <= _BACKWARD_THREADS else 1,
    )
    backward = forward._replace(entry="layer_norm_backward")
    return _Geometry(
        forward, forward_rows, forward_rows * forward_row, backward, backward_rows, backward_rows * backward_row
    )


def deferred_reference(total: Any, statistics: Any, gamma: Any, beta: Any) -> Any:
    standard = (total - statistics[:, :1]) * statistics[:, 1:]
    return standard * (1 if gamma is None else gamma) + (0 if beta is None else beta)


def _forward_reference(
    rms: bool,
    stored: float,
    x: Any,
    bias: Any,
    residual: Any,
    gamma: Any,
    beta: Any,
    total: Any,
    normed: Any,
    statistics: Any,
    rows: int,
    epsilon: float,
    seed: Any,
    site: int,
    rate: float,
    *earlier: Any,
) -> None:
    if earlier[0] is not None:
        residual = deferred_reference(residual, *earlier)
    if total is not None:
        x = (x if bias is None else x + stored * bias) * dropout_factors(x, seed, site, rate)
        if residual is not None:
            x += residual
        total[...] = x
    if statistics is None:
        return
    statistics[:, 0] = 0 if rms else x.mean(axis=1)
    centred = np.subtract(x, statistics[:, :1], out=normed)
    statistics[:, 1] = 1 / np.sqrt(np.einsum("rc,rc->r", centred, centred) / x.shape[1] + epsilon)
    if normed is None:
        return
    normed *= statistics[:, 1:]
    if gamma is not None:
        normed *= gamma
    if beta is not None:
        normed += beta


def _backward_reference(
    rms: bool,
    stored: float,
    d_output: Any,
    d_stream: Any,
    total: Any,
    statistics: Any,
    gamma: Any,
    d_x: Any,
    d_total: Any,
    partials: Any,
    rows: int,
    stream_is_normed: int,
    seed: Any,
    site: int,
    rate: float,
) -> None:
    if d_stream is not None and stream_is_normed:
        d_output, d_stream = d_output + d_stream, None
    gamma_terms = None
    gradient = d_output
    if total is not None:
        standard = (total - statistics[:, :1]) * statistics[:, 1:]
        gamma_terms = d_output * standard
        scaled = d_output if gamma is None else d_output * gamma
        standard *= np.einsum("rc,rc->r", scaled, standard)[:, None] / total.shape[1]
        centred = scaled if rms else scaled - scaled.mean(axis=1, keepdims=True)
        gradient = (centred - standard) * (stored * statistics[:, 1:])
    d_total[...] = gradient if d_stream is None else gradient + d_stream
    dropped = d_total if seed is None else np.multiply(d_total, dropout_factors(d_total, seed, site, rate), out=d_x)
    write_partials(partials, gamma_terms, None if total is None else d_output, dropped)
