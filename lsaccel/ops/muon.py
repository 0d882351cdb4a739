"""Muon's passes over flat buffers: the momentum before orthogonalising, and the step after it.

`adam_coefficients` has decided which parameters are updated, and by what their gradients are multiplied.
A group's `Settings` give the learning rate, the weight decay and, as `beta1`, the momentum.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.adam import Coefficients, Settings
from lsaccel.ops.contract import Backend, Call, InOut, Int, Out, Tensor, c_type, ceil_div, expect, kernel, wide
from lsaccel.ops.rounding import rounded

_THREADS = 256
_TILE = 4096
_SMALLEST_NORM = 1e-7  # as in torch.optim.Muon


class Place(NamedTuple):
    """A matrix's rows of the coefficients and the settings, and its start in the model's buffers and in the state."""

    slot: int
    group: int
    start: int
    state_start: int


class Matrices(NamedTuple):
    """Matrices of `size` elements each. `aligned` promises that the size and every start are multiples of eight."""

    places: Tensor  # int64 [matrices, len(Place)]
    size: int
    aligned: bool


def muon_direction(
    backend: Backend,
    coefficients: Tensor,
    settings: Tensor,
    matrices: Matrices,
    gradients: Tensor,
    momenta: Tensor,
    nesterov: bool,
    into: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the updated `momenta`, and `into` (`[matrices, size]`) with the directions, each of norm 1."""
    dtype = backend.dtype(gradients)
    expect(backend, "gradients", gradients, (None,), dtype)
    expect(backend, "momenta", momenta, (None,), wide(dtype))
    grid = _checked_grid(backend, coefficients, settings, matrices, into)
    entry = functools.partial(_kernel, dtype, backend.dtype(into), matrices)
    shared = (coefficients, settings, matrices.places, gradients, Int(matrices.size), Int(nesterov))
    args = (*shared, InOut(momenta), Out(grid[::-1], wide(dtype)))
    momenta, sums = backend.run(Call(entry("muon_momentum"), grid, _THREADS, args, _momentum))
    result = Out(backend.shape(into), backend.dtype(into), into)
    (x,) = backend.run(Call(entry("muon_direction"), grid, _THREADS, (*shared, momenta, sums, result), _direction))
    return momenta, x


def muon_update(
    backend: Backend,
    coefficients: Tensor,
    settings: Tensor,
    matrices: Matrices,
    x: Tensor,
    factor: float,
    weights: Tensor,
    copy: Tensor | None = None,
    follow_copy: bool = False,
) -> list[Tensor]:
    """Moves `weights` against `factor` times the orthogonalised `x`. `adam_update` explains the last three."""
    dtype = backend.dtype(weights if copy is None else copy)
    expect(backend, "weights", weights, (None,), wide(dtype))
    grid = _checked_grid(backend, coefficients, settings, matrices, x)
    updated = InOut(weights), None if copy is None else InOut(copy)
    args = (coefficients, settings, matrices.places, x, Int(matrices.size), float(factor), Int(follow_copy), *updated)
    entry = _kernel(dtype, backend.dtype(x), matrices, "muon_update")
    return backend.run(Call(entry, grid, _THREADS, args, functools.partial(_update, dtype)))


def _checked_grid(
    backend: Backend, coefficients: Tensor, settings: Tensor, matrices: Matrices, x: Tensor
) -> tuple[int, int]:
    expect(backend, "coefficients", coefficients, (None, len(Coefficients._fields)), "float64")
    expect(backend, "settings", settings, (None, len(Settings._fields)), "float64")
    expect(backend, "places", matrices.places, (None, len(Place._fields)), "int64")
    count = backend.shape(matrices.places)[0]
    expect(backend, "the directions", x, (count, matrices.size), backend.dtype(x))
    return ceil_div(matrices.size, _TILE), count


def _kernel(dtype: str, x_dtype: str, matrices: Matrices, entry: str) -> Kernel:
    defines = {"TILE": _TILE, "THREADS": _THREADS, "IN_CHUNKS": "true" if matrices.aligned else "false"}
    return kernel("optim/muon.cu", entry, dtype, X=c_type(x_dtype), **defines)  # type: ignore[arg-type]


def _active(
    coefficients: np.ndarray, settings: np.ndarray, places: np.ndarray, size: int
) -> Iterator[tuple[int, Coefficients, Settings, slice, slice]]:
    for index, (slot, group, start, state) in enumerate(places.tolist()):
        c, s = Coefficients(*coefficients[slot].tolist()), Settings(*settings[group].tolist())
        if c.active:
            yield index, c, s, slice(start, start + size), slice(state, state + size)


def _looking_ahead(g: np.ndarray, m: np.ndarray, momentum: float, nesterov: int) -> np.ndarray:
    return g + momentum * (m - g) if nesterov else m


@np.errstate(all="ignore")
def _momentum(*args: Any) -> None:
    coefficients, settings, places, gradients, size, nesterov, momenta, sums = args
    sums[:] = 0.0
    for index, c, s, own, state in _active(coefficients, settings, places, size):
        g, m = c.scale * gradients[own], momenta[state]
        m += c.gain1 * (g - m)
        sums[index] = np.add.reduceat(_looking_ahead(g, m, s.beta1, nesterov) ** 2, np.arange(0, size, _TILE))


@np.errstate(all="ignore")
def _direction(*args: Any) -> None:
    coefficients, settings, places, gradients, size, nesterov, momenta, sums, x = args
    x[:] = 0.0
    for index, c, s, own, state in _active(coefficients, settings, places, size):
        norm = np.fmax(np.sqrt(sums[index].sum()), _SMALLEST_NORM)
        x[index] = _looking_ahead(c.scale * gradients[own], momenta[state], s.beta1, nesterov) / norm


@np.errstate(all="ignore")
def _update(dtype: str, *args: Any) -> None:
    coefficients, settings, places, x, size, factor, follow_copy, weights, copy = args
    for index, c, s, own, state in _active(coefficients, settings, places, size):
        w = weights[own if copy is None else state]
        if copy is not None and follow_copy:
            np.copyto(w, copy[own], where=rounded(w, dtype) != copy[own])
        w -= c.decay * w
        w -= s.learning_rate * factor * x[index]
        if copy is not None:
            copy[own] = w
