"""The gradients of several small weights in one launch, which fills the card as none of them would alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from lsaccel.ops.contract import Backend, InOut, Int, Out, Parameter, Tensor, expect, kernel
from lsaccel.ops.product.pipeline import BOX, TILE_HEIGHT, TILE_WIDTH, WARP_ROWS, has_pipeline, pipeline_call

_MOST_WEIGHTS = 6
_ARGUMENTS = 6  # for each weight
_LEAST_BUSY = 0.7  # of the card. The launch takes as long however few tiles it has


class Pending(NamedTuple):
    """A gradient that is still to be made: `d_y.T @ x`."""

    weight: Parameter
    d_y: Tensor
    x: Tensor


class Batches:
    """Plans the launches for `layers`, the weights of each layer in the order of the backward pass.

    A layer's weights go together if they can. Those that are left over may join a later layer's.
    Each weight must be used once, and all on equal rows.
    """

    def __init__(self, backend: Backend, layers: Iterable[Sequence[Parameter]]) -> None:
        self._backend = backend
        self._batch_of: dict[Parameter, dict[Parameter, Pending | None]] = {}
        left_over: dict[Parameter, int] = {}
        for weights in layers:
            left_over |= self._plan(_candidates(backend, weights))
            left_over = self._plan(left_over)

    def _plan(self, tiles: dict[Parameter, int]) -> dict[Parameter, int]:
        """Returns the weights that found no place."""
        batch = dict[Parameter, Pending | None].fromkeys(_choose(self._backend, tiles))
        self._batch_of |= dict.fromkeys(batch, batch)
        return {weight: count for weight, count in tiles.items() if weight not in batch}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Takes over the planned gradients that come up inside. At the end it launches each batch that is whole."""
        token = _batches.set(self)
        try:
            yield
        finally:
            _batches.reset(token)
        for batch in self._batch_of.values():
            if batch and len(whole := list(filter(None, batch.values()))) == len(batch):
                with self._backend.aside(*(tensor for _, d_y, x in whole for tensor in (d_y, x))):
                    add_weight_gradients(self._backend, whole)
                batch.clear()

    def are_waiting(self) -> bool:
        """Whether a gradient that came up is still to be made."""
        return any(batch.get(weight) for weight, batch in self._batch_of.items())

    def take(self, pending: Pending) -> bool:
        batch = self._batch_of.get(pending.weight)
        if not batch or self._backend.shape(pending.x)[0] == 0:
            return False
        batch[pending.weight] = pending
        return True


_batches = ContextVar[Batches | None]("batches", default=None)


def joins_batch(pending: Pending) -> bool:
    """Whether the `Batches` that are collecting take this gradient over."""
    batches = _batches.get()
    return batches is not None and batches.take(pending)


def _candidates(backend: Backend, weights: Iterable[Parameter]) -> dict[Parameter, int]:
    """Each weight that may join a batch, with its tiles. One that fills the card alone is better left to cuBLAS."""
    shapes = {
        each: backend.shape(each.value) for each in weights if each.trainable and has_pipeline(backend, each.value)
    }
    tiles = {
        weight: outputs * inputs // (TILE_HEIGHT * TILE_WIDTH)
        for weight, (outputs, inputs) in shapes.items()
        if outputs % TILE_WIDTH == inputs % TILE_WIDTH == 0
    }
    return {weight: count for weight, count in tiles.items() if count <= 0.75 * backend.device.multiprocessors}


def _choose(backend: Backend, tiles: dict[Parameter, int]) -> list[Parameter]:
    """As many tiles as the card runs at once, or none."""
    room = backend.device.multiprocessors
    chosen: list[Parameter] = []
    for weight in sorted(tiles, key=tiles.__getitem__, reverse=True):
        if tiles[weight] <= room and len(chosen) < _MOST_WEIGHTS:
            chosen.append(weight)
            room -= tiles[weight]
    return chosen if len(chosen) > 1 and room <= (1 - _LEAST_BUSY) * backend.device.multiprocessors else []


def add_weight_gradients(backend: Backend, batch: Sequence[Pending]) -> None:
    rows, dtype = backend.shape(batch[0].x)[0], backend.dtype(batch[0].x)
    args: list[Any] = []
    boxes, tiles = dict[int, int](), 0
    for weight, d_y, x in batch:
        outputs, inputs = backend.shape(weight.value)
        expect(backend, "the output's gradient", d_y, (rows, outputs), dtype)
        expect(backend, "the input", x, (rows, inputs), dtype)
        result = InOut(weight.gradient) if weight.filled else Out((outputs, inputs), dtype, weight.gradient)
        boxes |= {len(args): BOX, len(args) + 1: BOX, len(args) + 2: WARP_ROWS}
        args += [d_y, x, result, weight.gradient if weight.filled else None, Int(outputs), Int(inputs)]
        tiles += outputs * inputs // (TILE_HEIGHT * TILE_WIDTH)
    for _ in range(_MOST_WEIGHTS - len(batch)):
        boxes |= dict.fromkeys(range(len(args), len(args) + 3), BOX)
        args += [None, None, None, None, Int(0), Int(0)]
    variant = kernel("product/weight_gradients.cu", "weight_gradients", dtype)
    gradients = backend.run(pipeline_call(variant, (tiles,), (*args, Int(rows)), boxes, _reference))
    for (weight, _, _), gradient in zip(batch, gradients, strict=True):
        weight.gradient, weight.filled = gradient, True


def _reference(*args: Any) -> None:
    for start in range(0, _MOST_WEIGHTS * _ARGUMENTS, _ARGUMENTS):
        d_y, x, result, earlier = args[start : start + 4]
        if result is not None:
            result[...] = d_y.T @ x + (0 if earlier is None else earlier)
