"""Low-rank adapters (LoRA): `y += scale * dropout(x) @ down.T @ up.T`.

Adapters of one shape that read one input share their launches: two in the forward pass, and three in the backward pass.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import (
    CHUNK,
    Backend,
    Call,
    Dropout,
    InOut,
    Int,
    Out,
    Parameter,
    Tensor,
    ceil_div,
    expect,
    kernel,
    wide,
)
from lsaccel.ops.random import dropout_factors

_SITES_PER_ADAPTER = 1 << 36  # as in the kernel
_SHRINK_WARPS, _SHRINK_RANKS = 16, 32
_EXPAND_WARPS = 4
_SUM_WARPS = 8
PART_ROWS = 2048  # more rows than this are summed in parts, to fill the card
_FIRST_TENSOR_CORES = {"float16": 75, "bfloat16": 80}  # the architecture from which `multiply_add` takes each type


class LowRank(NamedTuple):
    """`stacked` adapters, each with its own dropout mask. Adapter i adds to the columns from `first + i * step` on.

    The weights and their gradients are in fp32 whatever the pass's type, so fp32 adapters need no 16-bit copy.
    """

    down: Parameter  # [stacked * rank, inputs]
    up: Parameter  # [stacked * outputs, rank]
    scale: float = 1.0
    dropout: float = 0.0
    stacked: int = 1
    first: int = 0
    step: int = 0
    shares_down: bool = False  # with the other parts of a product, so its gradient must be written in their order

    def part(self, columns: slice) -> LowRank:
        assert self.stacked == 1 and self.first == 0, "only the adapter of a whole product can be split"
        return self._replace(up=self.up.part(columns), shares_down=True)

    def forward(
        self, backend: Backend, x: Tensor, y: Tensor, masks: Dropout, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        sizes = self._sizes(backend, x, y)
        args = (x, self.down.value, sizes.thin, Int(sizes.rows), Int(sizes.inputs), *self._dropout(masks))
        (low,) = backend.run(sizes.shrink("shrink_input", args, _shrink_input))
        args = (low, self.up.value, InOut(y), Int(sizes.rows), *sizes.band, float(self.scale * scale))
        (y,) = backend.run(sizes.expand("expand_output", sizes.outputs, self.stacked, args, _expand_output))
        return y, low

    def backward(
        self, backend: Backend, x: Tensor, low: Tensor, d_y: Tensor, d_x: Tensor | None, masks: Dropout
    ) -> Tensor | None:
        sizes, options = self._sizes(backend, x, d_y), (float(self.scale), *self._dropout(masks))
        args: tuple[Any, ...] = (d_y, self.up.value, sizes.thin, Int(sizes.rows), *sizes.band)
        (d_low,) = backend.run(sizes.shrink("shrink_gradient", args, _shrink_gradient))
        if self.down.trainable or self.up.trainable:
            operands = x, d_low, d_y, low
            with contextlib.nullcontext() if self.shares_down else backend.aside(*operands):
                self._add_gradients(backend, sizes, operands, options)
        if d_x is None:
            return None
        args = (d_low, self.down.value, InOut(d_x), *map(Int, (sizes.rows, sizes.inputs, self.stacked)), *options)
        return backend.run(sizes.expand("expand_gradient", sizes.inputs, 1, args, _expand_gradient))[0]

    def _add_gradients(
        self, backend: Backend, sizes: _Sizes, operands: tuple[Tensor, ...], options: tuple[Any, ...]
    ) -> None:
        weights, parts = (self.down, self.up), max(ceil_div(sizes.rows, PART_ROWS), 1)

        def final(weight: Parameter) -> Out | InOut:
            shape, dtype = tuple(backend.shape(weight.value)), backend.dtype(weight.value)
            return InOut(weight.gradient) if weight.filled else Out(shape, dtype, weight.gradient)

        def result(weight: Parameter) -> Out | InOut | None:
            partials = Out((parts, math.prod(backend.shape(weight.value))), backend.dtype(weight.value))
            return None if not weight.trainable else final(weight) if parts == 1 else partials

        filled, threads = 0 if parts > 1 else self.down.filled + 2 * self.up.filled, 32 * _SUM_WARPS
        args = (*operands, *map(result, weights), Int(sizes.rows), Int(sizes.inputs), *sizes.band, Int(filled))
        grid = ceil_div(sizes.inputs, 64) + ceil_div(sizes.outputs, 64), self.stacked * ceil_div(sizes.rank, 16), parts
        call = Call(sizes.variant._replace(entry="adapter_gradients"), grid, threads, (*args, *options), _gradients)
        for weight, gradient in zip((each for each in weights if each.trainable), backend.run(call), strict=True):
            if parts > 1:
                size, variant = backend.shape(gradient)[1], sizes.variant._replace(entry="add_parts")
                args = gradient, final(weight), Int(size), Int(parts), Int(weight.filled)
                (gradient,) = backend.run(Call(variant, (ceil_div(size, threads),), threads, args, _add_parts))
            weight.gradient, weight.filled = gradient, True

    def _dropout(self, masks: Dropout) -> tuple[Any, ...]:
        return masks._replace(rate=0.0 if masks.seed is None else self.dropout).args()

    def _sizes(self, backend: Backend, x: Tensor, y: Tensor) -> _Sizes:
        (rows, inputs), pitch, dtype = backend.shape(x), backend.shape(y)[1], backend.dtype(x)
        outputs, rank = backend.shape(self.up.value)[0] // self.stacked, backend.shape(self.up.value)[1]
        expect(backend, "the product's output", y, (rows, None), dtype)
        expect(backend, "the adapter's first matrix", self.down.value, (self.stacked * rank, inputs), wide(dtype))
        expect(backend, "the adapter's second matrix", self.up.value, (self.stacked * outputs, rank), wide(dtype))
        if self.first + (self.stacked - 1) * self.step + outputs > pitch or (self.stacked > 1 and self.step < outputs):
            raise ValueError(f"adapters of {outputs} outputs do not fit side by side in a product of {pitch}")
        band = pitch, self.first, self.step, outputs
        variant = kernel(
            "adapters/low_rank.cu",
            "",
            dtype,
            RANK=rank,
            WHOLE_BANDS=int(not any(size % CHUNK for size in (inputs, *band))),
            TENSOR_CORES=int(backend.device.arch >= _FIRST_TENSOR_CORES.get(dtype, math.inf)),
            SHRINK_WARPS=_SHRINK_WARPS,
            SHRINK_RANKS=_SHRINK_RANKS,
            EXPAND_WARPS=_EXPAND_WARPS,
            SUM_WARPS=_SUM_WARPS,
            PART_ROWS=PART_ROWS,
        )
        return _Sizes(variant, rows, inputs, outputs, rank, Out((self.stacked, rows, rank), dtype), [*map(Int, band)])


class _Sizes(NamedTuple):
    variant: Kernel
    rows: int
    inputs: int
    outputs: int
    rank: int
    thin: Out
    band: list[Int]  # where the adapters' outputs lie: the kernels' `pitch, first, step, outputs`

    def shrink(self, entry: str, args: tuple[Any, ...], reference: Any) -> Call:
        grid = ceil_div(self.rows, 16), self.thin.shape[0], ceil_div(self.rank, _SHRINK_RANKS)
        return Call(self.variant._replace(entry=entry), grid, 32 * _SHRINK_WARPS, args, reference)

    def expand(self, entry: str, width: int, bands: int, args: tuple[Any, ...], reference: Any) -> Call:
        grid = ceil_div(self.rows, 32), ceil_div(width, 32 * _EXPAND_WARPS), bands
        return Call(self.variant._replace(entry=entry), grid, 32 * _EXPAND_WARPS, args, reference)


def _mask(like: Any, adapter: int, seed: Any, site: int, rate: float) -> Any:
    return dropout_factors(like, seed, site + adapter * _SITES_PER_ADAPTER, rate)


def _band(y: Any, adapter: int, pitch: int, first: int, step: int, outputs: int) -> Any:
    return y[:, first + adapter * step :][:, :outputs]


def _shrink_input(x: Any, down: Any, low: Any, rows: int, inputs: int, *dropout: Any) -> None:
    for adapter, weight in enumerate(np.split(down, len(low))):
        low[adapter] = x * _mask(x, adapter, *dropout) @ weight.T


def _shrink_gradient(d_y: Any, up: Any, d_low: Any, rows: int, *band: int) -> None:
    for adapter, weight in enumerate(np.split(up, len(d_low))):
        d_low[adapter] = _band(d_y, adapter, *band) @ weight


def _expand_output(low: Any, up: Any, y: Any, rows: int, *options: Any) -> None:
    *band, scale = options
    for adapter, weight in enumerate(np.split(up, len(low))):
        _band(y, adapter, *band)[...] += scale * (low[adapter] @ weight.T)


def _expand_gradient(
    d_low: Any, down: Any, d_x: Any, rows: int, inputs: int, count: int, scale: float, *dropout: Any
) -> None:
    for adapter, weight in enumerate(np.split(down, count)):
        d_x += scale * (d_low[adapter] @ weight) * _mask(d_x, adapter, *dropout)


def _gradients(
    x: Any, d_low: Any, d_y: Any, low: Any, d_down: Any, d_up: Any, rows: int, inputs: int, *options: Any
) -> None:
    band, (filled, scale), dropout = options[:4], options[4:6], options[6:]
    downs = [thin.T @ (x * _mask(x, adapter, *dropout)) for adapter, thin in enumerate(d_low)]
    ups = [_band(d_y, adapter, *band).T @ thin for adapter, thin in enumerate(low)]
    for slot, (result, terms) in enumerate(((d_down, downs), (d_up, ups))):
        if result is not None:
            total = scale * np.concatenate(terms).ravel()
            if not filled >> slot & 1:
                result[...] = 0
            result.reshape(-1)[: total.size] += total


def _add_parts(partials: Any, gradient: Any, size: int, parts: int, filled: int) -> None:
    gradient[...] = partials.sum(axis=0).reshape(gradient.shape) + (gradient if filled else 0)
