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


_batch = ContextVar[dict[Parameter, Pending | None] | None]("batch", default=None)


@contextlib.contextmanager
def batching(backend: Backend, weights: Iterable[Parameter]) -> Iterator[None]:
    """Makes the gradients of some of `weights` together, at the end. Each must be used once inside, on equal rows."""
    batch = dict[Parameter, Pending | None].fromkeys(_choose(backend, weights))
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)
    if pending := [each for each in batch.values() if each is not None]:
        add_weight_gradients(backend, pending)


def joins_batch(backend: Backend, pending: Pending) -> bool:
    """Whether an enclosing `batching` takes this gradient over."""
    batch = _batch.get()
    joins = batch is not None and pending.weight in batch and backend.shape(pending.x)[0] > 0
    if batch is not None and joins:
        batch[pending.weight] = pending
    return joins


def _choose(backend: Backend, weights: Iterable[Parameter]) -> list[Parameter]:
    """As many tiles as the card runs at once, or none. A weight that fills it alone is better left to cuBLAS."""
    room = backend.device.multiprocessors
    shapes = {
        each: backend.shape(each.value) for each in weights if each.trainable and has_pipeline(backend, each.value)
    }
    tiles = {
        weight: outputs * inputs // (TILE_HEIGHT * TILE_WIDTH)
        for weight, (outputs, inputs) in shapes.items()
        if outputs % TILE_WIDTH == inputs % TILE_WIDTH == 0
    }
    chosen: list[Parameter] = []
    for weight in sorted(tiles, key=tiles.__getitem__, reverse=True):
        if tiles[weight] <= min(room, 0.75 * backend.device.multiprocessors) and len(chosen) < _MOST_WEIGHTS:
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
