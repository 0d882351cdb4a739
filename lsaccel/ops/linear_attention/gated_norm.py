"""`y = rms_norm(x) * weight * swish(gate)` for each head, which follows linear attention."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.column_sum import add_partials, write_partials
from lsaccel.ops.contract import (
    CHUNK,
    Backend,
    Call,
    Int,
    Out,
    Parameter,
    Size,
    Tensor,
    ceil_div,
    expect,
    kernel,
    lanes_for,
    wide,
)
from lsaccel.ops.linear_attention import Columns

_THREADS = 256
_RESIDENT_BLOCKS = 4


class HeadNorm(NamedTuple):
    weight: Parameter  # [head size], shared by the heads
    epsilon: float


def gated_norm_forward(backend: Backend, x: Tensor, gate: Columns, norm: HeadNorm) -> Tensor:
    variant, blocks, counts = _launch(backend, "gated_norm_forward", x, gate, norm)
    y = Out(backend.shape(x), backend.dtype(x))
    args = (x, *gate.args(backend), norm.weight.value, float(norm.epsilon), y, *counts)
    return backend.run(Call(variant, (blocks,), _THREADS, args, _forward_reference))[0]


def gated_norm_backward(
    backend: Backend, d_y: Tensor, x: Tensor, gate: Columns, norm: HeadNorm
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and of the gate's matrix, whose other columns are left for the caller to write."""
    variant, blocks, counts = _launch(backend, "gated_norm_backward", x, gate, norm)
    dtype, blocks = backend.dtype(x), backend.minimum(blocks, backend.device.multiprocessors * _RESIDENT_BLOCKS)
    expect(backend, "d_y", d_y, backend.shape(x), dtype)
    args = (
        *(d_y, x, *gate.args(backend), norm.weight.value, float(norm.epsilon)),
        *(Out(backend.shape(x), dtype), Out(backend.shape(gate.matrix), dtype)),
        *(Out((blocks, *backend.shape(norm.weight.value)), wide(dtype)), *counts),
    )
    d_x, d_matrix, partials = backend.run(Call(variant, (blocks,), _THREADS, args, _backward_reference))
    add_partials(backend, partials, [norm.weight])
    return d_x, d_matrix


def _launch(
    backend: Backend, entry: str, x: Tensor, gate: Columns, norm: HeadNorm
) -> tuple[Kernel, Size, tuple[Int, Int]]:
    dtype, (rows, width) = backend.dtype(x), backend.shape(x)
    expect(backend, "the gate", gate.matrix, (rows, None), dtype)
    expect(backend, "the norm's weight", norm.weight.value, (None,), dtype)
    (size,), stride = backend.shape(norm.weight.value), backend.shape(gate.matrix)[1]
    if size < 1 or width % size:
        raise ValueError(f"a norm over heads of {size} does not divide a width of {width}")
    if not 0 <= gate.start <= stride - width:
        raise ValueError(f"the gate needs columns {gate.start} to {gate.start + width}, but there are {stride}")
    team = lanes_for(size)
    aligned = all(offset % CHUNK == 0 for offset in (size, gate.start, stride))
    variant = kernel(
        "linear_attention/gated_norm.cu", entry, dtype, HEAD_SIZE=size, TEAM=team, HEADS_ALIGNED=int(aligned)
    )
    return variant, ceil_div(rows * (width // size), _THREADS // team), (Int(width // size), Int(rows))


def _factors(
    x: np.ndarray, gates: np.ndarray, start: int, size: int, epsilon: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """With a row for each head of each token: the normed values, their scale, the gate and its sigmoid."""
    values, gate = x.reshape(-1, size), gates[:, start : start + x.shape[1]].reshape(-1, size)
    scale = ((values * values).mean(axis=1, keepdims=True) + epsilon) ** -0.5
    return values * scale, scale, gate, np.exp(-np.logaddexp(0, -gate))


def _forward_reference(
    x: np.ndarray, gates: np.ndarray, start: int, stride: int, weight: np.ndarray, epsilon: float, y: np.ndarray,
    heads: int, rows: int,
) -> None:  # fmt: skip
    normed, _, gate, opening = _factors(x, gates, start, len(weight), epsilon)
    y[...] = (normed * weight * gate * opening).reshape(y.shape)


def _backward_reference(
    d_y: np.ndarray, x: np.ndarray, gates: np.ndarray, start: int, stride: int, weight: np.ndarray, epsilon: float,
    d_x: np.ndarray, d_gates: np.ndarray, partials: np.ndarray, heads: int, rows: int,
) -> None:  # fmt: skip
    normed, scale, gate, opening = _factors(x, gates, start, len(weight), epsilon)
    d_y, swish = d_y.reshape(normed.shape), gate * opening
    d_normed = d_y * weight * swish
    d_x[...] = ((d_normed - normed * (d_normed * normed).mean(axis=1, keepdims=True)) * scale).reshape(x.shape)
    d_gate = d_y * normed * weight * (opening + swish * (1 - opening))
    d_gates[:, start : start + x.shape[1]] = d_gate.reshape(x.shape)
    write_partials(partials, d_y * normed * swish)
