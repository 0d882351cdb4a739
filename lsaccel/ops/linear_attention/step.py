"""One decoding step of gated linear attention, on a state of constant size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lsaccel.ops.contract import Backend, Call, InOut, Int, Out, Tensor, ceil_div, expect, kernel, wide
from lsaccel.ops.linear_attention import Operands, check_operands
from lsaccel.ops.linear_attention.reference import log_decay_of

_THREADS = 256


class Lineage(NamedTuple):
    """int32 tensors, as in `blocks.decoding.Step`."""

    index: Tensor
    parents: Tensor
    entries: Tensor


def linear_attention_step(backend: Backend, operands: Operands, states: Tensor, lineage: Lineage) -> Tensor:
    """Returns `out [rows, value_width]`, and updates `states [2, room, heads, key size, value size]` in place."""
    check_operands(backend, operands)
    q, k, v, gates, heads = operands[:5]
    dtype, rows, room = backend.dtype(gates), backend.shape(gates)[0], backend.shape(states)[1]
    expect(backend, "the states", states, (2, None, *heads), wide(dtype))
    for name, tensor, size in zip(Lineage._fields, lineage, (1, rows, rows), strict=True):
        expect(backend, name, tensor, (size,), "int32")
    if rows > room:
        raise ValueError(f"the states have room for {room} rows, but there are {rows}")
    columns = 1 if heads.value_size % 4 else 4
    sizes = {"KEY_SIZE": heads.key_size, "VALUE_SIZE": heads.value_size, "LANE_COLUMNS": columns}
    args = (
        *(*q.args(backend), *k.args(backend), *v.args(backend), gates, float(operands.gate_scale), *lineage),
        *(InOut(states), Out((rows, heads.value_width), dtype), Int(room), Int(heads.count)),
    )
    grid = (rows * ceil_div(heads.value_size, 32 * columns), heads.count)
    variant = kernel("linear_attention/step.cu", "linear_attention_step", dtype, **sizes)
    return backend.run(Call(variant, grid, _THREADS, args, _reference))[1]


def _reference(
    q: np.ndarray, q_start: int, q_stride: int, k: np.ndarray, k_start: int, k_stride: int,
    v: np.ndarray, v_start: int, v_stride: int, gates: np.ndarray, gate_scale: float,
    index: np.ndarray, parents: np.ndarray, entries: np.ndarray, states: np.ndarray, out: np.ndarray,
    room: int, heads: int,
) -> None:  # fmt: skip
    (key_size, value_size), half = states.shape[3:], index[0] & 1
    live, real = np.flatnonzero(parents >= 0), np.flatnonzero((parents >= 0) & (entries >= 0))

    def read(matrix: np.ndarray, start: int, size: int) -> np.ndarray:
        return matrix[real, start : start + heads * size].reshape(-1, heads, 1, size)

    states[half, live] = states[1 - half, parents[live]] if index[0] else 0
    decay = np.exp(log_decay_of(read(gates, 0, key_size), gate_scale))
    update = read(k, k_start, key_size).swapaxes(2, 3) * read(v, v_start, value_size)
    states[half, real] = decay.swapaxes(2, 3) * states[half, real] + update
    out[...] = 0
    out[real] = (read(q, q_start, key_size) @ states[half, real]).reshape(-1, out.shape[1]) * key_size**-0.5
