"""The launches of linear attention in NumPy. Each takes the compile-time sizes, then the kernel's arguments.

Arrays of a chunk's rows are `[chunks, heads, tile, columns]`, in the order of the scan.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

Array = np.ndarray

_STRONGEST_DECAY = -100.0  # as good as zero, and it keeps the running sums finite


class Sizes(NamedTuple):
    tile: int
    key_size: int
    value_size: int


class _Scan:
    def __init__(self, tile: int, marks: Array, heads: int, rows: int, reverse: int) -> None:
        self.tile, self.heads, self.rows, self.order = tile, heads, rows, slice(None, None, -1 if reverse else 1)
        bits = marks[:, :, None] >> np.arange(tile) & 1
        self.real, self.starts = bits[:, 0] == 1, bits[:, 1] == 1
        self.sentence = np.cumsum(self.starts, axis=1)[:, None, :, None]
        # A state enters a chunk unless its first real row starts a sentence. The last entry is for the end.
        first_starts = self.starts[np.arange(len(marks)), self.real.argmax(axis=1)]
        self.entered = np.concatenate([[False], ~first_starts[1:], [False]])
        self.crossed = self.entered[:-1] & self.entered[1:] & ~self.starts.any(axis=1)

    def read(self, matrix: Array, start: int, size: int) -> Array:
        padded = np.zeros((self.real.size, self.heads * size), matrix.dtype)
        padded[: self.rows] = matrix[:, start : start + self.heads * size]
        chunks = padded[self.order].reshape(-1, self.tile, self.heads, size).swapaxes(1, 2)
        return np.where(self.real[:, None, :, None], chunks, 0)

    def write(self, matrix: Array, start: int, chunks: Array, add: int = 0) -> None:
        values = chunks.swapaxes(1, 2).reshape(self.real.size, -1)[self.order][: self.rows]
        columns = matrix[:, start : start + values.shape[1]]
        columns[...] = columns + values if add else values

    def states_at(self, states: Array, sizes: Sizes, leaving: int) -> Array:
        """The state that enters each chunk, or that leaves it; zeros where none is stored."""
        stored = self.entered[leaving : leaving + len(states), None, None, None]
        return np.where(stored, np.roll(states[..., : sizes.key_size, : sizes.value_size], -leaving, axis=0), 0)


class _Decays:
    def __init__(self, scan: _Scan, gates: Array, gate_scale: float) -> None:
        self.decaying = (scan.real & ~scan.starts)[:, None, :, None]
        steps = np.where(self.decaying, np.maximum(log_decay_of(gates, gate_scale), _STRONGEST_DECAY), 0)
        sums = np.cumsum(steps, axis=2, dtype=np.float64)
        self._steps = np.where(scan.starts[:, None, :, None], 0, np.exp(steps))
        self.since_entry = np.exp(sums).astype(gates.dtype) * (scan.sentence == 0)
        self.until_exit = np.exp(sums[:, :, -1:] - sums).astype(gates.dtype) * (
            scan.sentence == scan.sentence[:, :, -1:]
        )
        self.whole = np.exp(sums[:, :, -1]).astype(gates.dtype)

    def by_distance(self) -> Iterator[tuple[Array, Array, Array]]:
        """For each distance: the later rows, the earlier ones, and the decays between them."""
        rows, between = np.arange(self._steps.shape[2]), np.ones_like(self._steps)
        for distance in rows:
            yield rows[distance:], rows[: len(rows) - distance], between
            between = between[:, :, :-1] * self._steps[:, :, distance + 1 :]


def log_decay_of(gates: Array, gate_scale: float) -> Array:
    return -gate_scale * np.logaddexp(0, -gates) if gate_scale else gates


def scores(
    sizes: Sizes, q: Array, q_start: int, q_stride: int, k: Array, k_start: int, k_stride: int, gates: Array,
    gate_scale: float, spans: Array, marks: Array, pairs: Array, queries: Array, keys: Array, decays: Array,
    heads: int, rows: int, reverse: int,
) -> None:  # fmt: skip
    own, size = np.arange(rows), sizes.key_size
    flags = np.zeros((2, len(marks) * sizes.tile), np.int64)
    flags[0, :rows] = (spans[:, 0] <= own) & (own < spans[:, 1])
    flags[1, :rows] = flags[0, :rows] & (own == (spans[:, 1] - 1 if reverse else spans[:, 0]))
    marks[...] = (flags[:, :: -1 if reverse else 1].reshape(2, -1, sizes.tile) << np.arange(sizes.tile)).sum(axis=2).T

    scan = _Scan(sizes.tile, marks, heads, rows, reverse)
    q, k = scan.read(q, q_start, size) * size**-0.5, scan.read(k, k_start, size)
    decay = _Decays(scan, scan.read(gates, 0, size), gate_scale)
    pairs[...] = queries[...] = keys[...] = decays[...] = 0
    queries[..., :size], keys[..., :size], decays[..., :size] = q * decay.since_entry, k * decay.until_exit, decay.whole
    for later, earlier, between in decay.by_distance():
        pairs[:, :, later, earlier] = (q[:, :, later] * k[:, :, earlier] * between).sum(axis=3)


def states(
    sizes: Sizes, left: Array, right: Array, right_start: int, right_stride: int, decays: Array, marks: Array,
    result: Array, backward: int, share: int, heads: int, rows: int, reverse: int,
) -> None:  # fmt: skip
    scan = _Scan(sizes.tile, marks, heads, rows, reverse)
    right = scan.read(right, right_start, sizes.value_size)
    result[...] = 0
    state = np.zeros(())
    for chunk in range(len(marks))[:: -1 if backward else 1]:
        if scan.entered[target := chunk + 1 - backward]:
            update = left[chunk].swapaxes(1, 2) @ right[chunk]
            state = update + decays[chunk, :, :, None] * state if scan.crossed[chunk] else update
            result[target, :, :, : sizes.value_size] = state


def values(
    sizes: Sizes, pairs: Array, source: Array, source_start: int, source_stride: int, left: Array, stored: Array,
    marks: Array, result: Array, result_start: int, result_stride: int, add: int, backward: int,
    heads: int, rows: int, reverse: int,
) -> None:  # fmt: skip
    scan = _Scan(sizes.tile, marks, heads, rows, reverse)
    within = (pairs.swapaxes(2, 3) if backward else pairs) @ scan.read(source, source_start, sizes.value_size)
    scan.write(
        result, result_start, within + left[..., : sizes.key_size] @ scan.states_at(stored, sizes, backward), add
    )


def key_gradients(
    sizes: Sizes, q: Array, q_start: int, q_stride: int, k: Array, k_start: int, k_stride: int,
    v: Array, v_start: int, v_stride: int, gates: Array, gate_scale: float, d_out: Array, stored: Array,
    d_stored: Array, marks: Array, d_q_matrix: Array, d_k_matrix: Array, d_gates: Array, add: int,
    heads: int, rows: int, reverse: int,
) -> None:  # fmt: skip
    scan, size = _Scan(sizes.tile, marks, heads, rows, reverse), sizes.key_size
    q, k, gates = scan.read(q, q_start, size), scan.read(k, k_start, size), scan.read(gates, 0, size)
    v, d_out = scan.read(v, v_start, sizes.value_size), scan.read(d_out, 0, sizes.value_size) * size**-0.5
    state, d_state = scan.states_at(stored, sizes, leaving=0), scan.states_at(d_stored, sizes, leaving=1)
    decay = _Decays(scan, gates, gate_scale)

    d_q, d_k = d_out @ state.swapaxes(2, 3) * decay.since_entry, v @ d_state.swapaxes(2, 3) * decay.until_exit
    carried = (state * d_state).sum(axis=3) * decay.whole * scan.crossed[:, None, None]
    through_state = (k * d_k).sum(axis=2) + carried
    d_pairs = d_out @ v.swapaxes(2, 3)
    for later, earlier, between in decay.by_distance():
        weights = d_pairs[:, :, later, earlier, None] * between
        d_q[:, :, later] += weights * k[:, :, earlier]
        d_k[:, :, earlier] += weights * q[:, :, later]
    d_log_decay = np.cumsum((q * d_q - k * d_k)[:, :, ::-1], axis=2)[:, :, ::-1] + through_state[:, :, None]
    slope = gate_scale * np.exp(-np.logaddexp(0, gates)) if gate_scale else 1
    scan.write(d_q_matrix, q_start, d_q, add)
    scan.write(d_k_matrix, k_start, d_k, add)
    scan.write(d_gates, 0, np.where(decay.decaying, d_log_decay * slope, 0))
