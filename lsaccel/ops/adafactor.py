"""Adafactor over flat buffers, with transformers' arithmetic, in five launches for any number of parameters.

`adam_coefficients` has decided which parameters are updated, and by what their gradients are multiplied.
A group's `Settings` give the learning rate, the weight decay and `beta1`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lsaccel.ops.adam import Coefficients, Settings
from lsaccel.ops.contract import Backend, Call, InOut, Int, Out, Tensor, ceil_div, expect, kernel, wide

_HEIGHT, _WIDTH = 128, 256  # of a tile. A block has a thread for each column


class Options(NamedTuple):
    """Under transformers' names, but for the two halves of its `eps`."""

    epsilon: float = 1e-30
    least_scale: float = 1e-3
    clip_threshold: float = 1.0
    decay_rate: float = -0.8
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False


class Placed(NamedTuple):
    """A contiguous parameter, with its row of the settings and its start in the model's buffers and in the momenta."""

    shape: tuple[int, ...]
    group: int
    start: int
    state_start: int


class Matrix(NamedTuple):
    """A parameter's last two dimensions. `row_start` and `column_start` find its factors among the moments."""

    slot: int
    start: int
    state_start: int
    rows: int
    columns: int
    row_start: int
    column_start: int
    first_tile: int


class Span(NamedTuple):
    """A parameter's tiles."""

    group: int
    size: int
    first_tile: int
    tiles: int


class Tables(NamedTuple):
    matrices: Tensor  # int64 [matrices, len(Matrix)]
    owners: Tensor  # int32 [tiles], each tile's matrix
    spans: Tensor  # int64 [slots, len(Span)]


class Factored(NamedTuple):
    """What Adafactor updates: `rms` is the weights' root mean square in each slot, before the step."""

    weights: Tensor
    moments: Tensor
    rms: Tensor
    momenta: Tensor | None = None


def lay_out(parameters: Sequence[Placed]) -> tuple[Tables, list[int]]:
    """NumPy tables, and the bounds of each parameter's row factors and then its column factors among the moments."""
    matrices, counts, spans, bounds, tiles = [], [], [], [0], 0
    for slot, (shape, group, start, state_start) in enumerate(parameters):
        *outer, rows, columns = (1, 1, *shape)
        stacked, each = math.prod(outer), ceil_div(rows, _HEIGHT) * ceil_div(columns, _WIDTH)
        row_start, column_start = bounds[-1], bounds[-1] + stacked * rows
        first = Matrix(slot, start, state_start, rows, columns, row_start, column_start, tiles)
        step = Matrix(0, rows * columns, rows * columns, 0, 0, rows, columns, each)
        matrices.append(np.array(first, np.int64) + np.outer(np.arange(stacked), step))
        counts += [each] * stacked
        spans.append(Span(group, math.prod(shape), tiles, stacked * each))
        bounds += [column_start, column_start + stacked * columns]
        tiles += stacked * each
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return Tables(np.concatenate(matrices), owners, np.array(spans, np.int64)), bounds


def adafactor_update(
    backend: Backend,
    coefficients: Tensor,
    settings: Tensor,
    steps: Tensor,
    tables: Tables,
    gradients: Tensor,
    state: Factored,
    options: Options,
) -> Factored:
    """One step. `steps` already counts it. As in transformers, 16-bit weights have no fp32 masters."""
    dtype, (tiles,), (slots,) = backend.dtype(gradients), backend.shape(tables.owners), backend.shape(steps)
    expect(backend, "coefficients", coefficients, (slots, len(Coefficients._fields)), "float64")
    expect(backend, "settings", settings, (None, len(Settings._fields)), "float64")
    expect(backend, "spans", tables.spans, (slots, len(Span._fields)), "int64")
    expect(backend, "weights", state.weights, backend.shape(gradients), dtype)
    expect(backend, "rms", state.rms, (slots,), wide(dtype))
    for name in ("moments", "momenta"):
        expect(backend, name, getattr(state, name), (None,), wide(dtype))

    def run(entry: str, blocks: int, reference: Callable[..., None], *args: Any) -> list[Tensor]:
        variant = kernel("optim/adafactor.cu", f"adafactor_{entry}", dtype, HEIGHT=_HEIGHT, THREADS=_WIDTH)
        return backend.run(Call(variant, (blocks,), _WIDTH, args, np.errstate(all="ignore")(reference)))

    def sums(*shape: int) -> Out:
        return Out(shape, wide(dtype))

    tiled = coefficients, tables.matrices, tables.owners
    results = sums(tiles, _HEIGHT), sums(tiles, _WIDTH), sums(tiles)
    *by_side, of_weights = run("sums", tiles, _sums, *tiled, gradients, state.weights, *results)
    decay = float(options.epsilon), float(options.decay_rate)
    factors = run("moments", tiles, _moments, *tiled, steps, *by_side, *decay, InOut(state.moments), sums(tiles))
    (of_updates,) = run("squares", tiles, _squares, *tiled, gradients, *factors, sums(tiles))
    limits = float(options.least_scale), float(options.clip_threshold)
    switches = map(Int, (options.scale_parameter, options.relative_step, options.warmup_init))
    inputs = coefficients, settings, tables.spans, steps, of_weights, of_updates, *limits, *switches
    rms, rates = run("rates", slots, _rates, *inputs, InOut(state.rms), sums(slots, 2))
    updated = InOut(state.weights), None if state.momenta is None else InOut(state.momenta)
    weights, *momenta = run("update", tiles, _update, *tiled, gradients, *factors, rates, *updated)
    return Factored(weights, factors[0], rms, *momenta)


class _Active(NamedTuple):
    """A matrix that is being updated, as the references see it."""

    matrix: Matrix
    coefficients: Coefficients

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.matrix.rows, _HEIGHT), ceil_div(self.matrix.columns, _WIDTH)

    def values(self, buffer: np.ndarray, start: int | None = None) -> np.ndarray:
        rows, columns = self.matrix.rows, self.matrix.columns
        return buffer[self.matrix.start if start is None else start :][: rows * columns].reshape(rows, columns)

    def tiles(self, by_tile: np.ndarray) -> np.ndarray:
        return by_tile[self.matrix.first_tile :][: math.prod(self.grid)].reshape(*self.grid, *by_tile.shape[1:])

    def cut(self, values: np.ndarray) -> np.ndarray:
        """As `[down, rows, across, columns]`. A matrix of several tiles is padded with zeros."""
        (down, across), (rows, columns) = self.grid, values.shape
        height, width = min(rows, _HEIGHT), min(columns, _WIDTH)
        padded = np.pad(values, ((0, down * height - rows), (0, across * width - columns)))
        return padded.reshape(down, height, across, width)

    def factors(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        m = self.matrix
        return moments[m.row_start :][: m.rows], moments[m.column_start :][: m.columns]

    def update(self, gradients: np.ndarray, moments: np.ndarray, row_totals: np.ndarray) -> np.ndarray:
        r, c = self.factors(moments)
        mean = self.tiles(row_totals)[:, 0].sum() / self.matrix.rows
        return self.coefficients.scale * self.values(gradients) * np.outer(1 / np.sqrt(r / mean), 1 / np.sqrt(c))


def _active(coefficients: np.ndarray, matrices: np.ndarray) -> Iterator[_Active]:
    for matrix in map(Matrix._make, matrices.tolist()):
        if coefficients[matrix.slot, 0] and matrix.rows * matrix.columns:
            yield _Active(matrix, Coefficients._make(coefficients[matrix.slot].tolist()))


def _sums(*args: Any) -> None:
    coefficients, matrices, _, gradients, weights, row_sums, column_sums, weight_sums = args
    row_sums[:] = column_sums[:] = weight_sums[:] = 0.0
    for each in _active(coefficients, matrices):
        squares = each.cut((each.coefficients.scale * each.values(gradients)) ** 2)
        each.tiles(row_sums)[..., : squares.shape[1]] = squares.sum(3).swapaxes(1, 2)
        each.tiles(column_sums)[..., : squares.shape[3]] = squares.sum(1)
        each.tiles(weight_sums)[:] = each.cut(each.values(weights) ** 2).sum(3).sum(1)


def _moments(*args: Any) -> None:
    coefficients, matrices, _, steps, row_sums, column_sums, epsilon, decay_rate, moments, row_totals = args
    row_totals[:] = 0.0
    for each in _active(coefficients, matrices):
        gain, (r, c) = float(steps[each.matrix.slot]) ** decay_rate, each.factors(moments)
        r[:] = (1 - gain) * r + gain * (each.tiles(row_sums).sum(1).ravel()[: len(r)] / len(c) + epsilon)
        c[:] = (1 - gain) * c + gain * (each.tiles(column_sums).sum(0).ravel()[: len(c)] / len(r) + epsilon)
        each.tiles(row_totals)[:, 0] = np.add.reduceat(r, np.arange(0, len(r), _HEIGHT))


def _squares(*args: Any) -> None:
    coefficients, matrices, _, gradients, moments, row_totals, sums = args
    sums[:] = 0.0
    for each in _active(coefficients, matrices):
        each.tiles(sums)[:] = each.cut(each.update(gradients, moments, row_totals) ** 2).sum(3).sum(1)


def _rates(*args: Any) -> None:
    coefficients, settings, spans, steps, weight_sums, update_sums, least_scale, clip_threshold, *rest = args
    scale_parameter, relative_step, warmup_init, rms, rates = rest
    rates[:] = 0.0
    for slot, span in enumerate(map(Span._make, spans.tolist())):
        if not coefficients[slot, 0] or not span.size:
            continue
        s, step, tiles = (
            Settings(*settings[span.group]),
            steps[slot],
            slice(span.first_tile, span.first_tile + span.tiles),
        )
        rms[slot], of_update = (math.sqrt(sums[tiles].sum() / span.size) for sums in (weight_sums, update_sums))
        rate = min(1e-6 * step if warmup_init else 1e-2, step**-0.5) if relative_step else s.learning_rate
        rate *= max(least_scale, rms[slot]) if scale_parameter else 1.0
        rates[slot] = rate / max(1.0, of_update / clip_threshold), rate * s.weight_decay


def _update(*args: Any) -> None:
    coefficients, matrices, _, gradients, moments, row_totals, rates, weights, momenta = args
    for each in _active(coefficients, matrices):
        (rate, decay), w = rates[each.matrix.slot], each.values(weights)
        u = rate * each.update(gradients, moments, row_totals)
        if momenta is not None:
            m = each.values(momenta, each.matrix.state_start)
            u = m[:] = each.coefficients.beta1 * m + each.coefficients.gain1 * u
        w -= decay * w
        w -= u
