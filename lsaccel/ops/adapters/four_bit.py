"""Frozen weights in bitsandbytes' 4-bit formats, NF4 and FP4, which differ only in their table of 16 values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from lsaccel.ops.contract import CHUNK, Backend, Call, Int, Out, Parameter, Tensor, ceil_div, expect, kernel, value_of

_THREADS = 256
_ITEMS = 4  # chunks for each thread


class FourBit(NamedTuple):
    """One matrix. Each `block` elements share a scale, and under double quantisation each `group` scales do too."""

    shape: tuple[int, int]
    packed: Parameter  # uint8, two elements to a byte
    code: Parameter  # the 16 values
    block: int
    scales: Parameter  # of the blocks, or else of the groups
    group: int = 1
    coded_scales: Parameter | None = None  # uint8, for each block
    scale_code: Parameter | None = None  # the 256 values
    offset: Parameter | None = None  # [1]: added to each block's scale


class _AllocatingBackend(Backend, Protocol):
    def scratch(self, shape: Sequence[int], dtype: str) -> Tensor:
        """Uninitialised memory, whose rows can be sliced and written apart."""


class Quantised(NamedTuple):
    """The weight of a product that computes in `dtype`: matrices, stacked along their first dimension."""

    matrices: tuple[FourBit, ...]
    dtype: str

    @property
    def shape(self) -> tuple[int, int]:
        return sum(matrix.shape[0] for matrix in self.matrices), self.matrices[0].shape[1]

    def unpack(self, backend: Backend) -> Tensor:
        weight, row = cast(_AllocatingBackend, backend).scratch(self.shape, self.dtype), 0
        for matrix in self.matrices:
            unpack(backend, matrix, self.dtype, weight[row : (row := row + matrix.shape[0])])
        return weight


def unpack(backend: Backend, matrix: FourBit, dtype: str, into: Tensor | None = None) -> Tensor:
    count, block, group = matrix.shape[0] * matrix.shape[1], matrix.block, matrix.group
    if block < CHUNK or block & (block - 1) or group & (group - 1):
        raise ValueError(f"4-bit weights need blocks whose sizes are powers of two, not {block} and {group}")
    tensors = (
        ("the packed weight", matrix.packed, ceil_div(count, 2), "uint8"),
        ("the table of 4-bit values", matrix.code, 16, "float32"),
        ("the scales", matrix.scales, ceil_div(count, block * group), "float32"),
        ("the coded scales", matrix.coded_scales, ceil_div(count, block), "uint8"),
        ("the table of scales", matrix.scale_code, 256, "float32"),
        ("the scales' offset", matrix.offset, 1, "float32"),
    )
    for name, handle, size, kind in tensors:
        expect(backend, name, value_of(handle), (size,), kind)
    sizes = map(Int, (count, block.bit_length() - 1, group.bit_length() - 1))
    call = Call(
        kernel("adapters/four_bit.cu", "unpack_four_bit", dtype, THREADS=_THREADS, ITEMS=_ITEMS),
        (ceil_div(count, _THREADS * _ITEMS * CHUNK),),
        _THREADS,
        (*(value_of(handle) for _, handle, _, _ in tensors), Out(matrix.shape, dtype, into), *sizes),
        _reference,
    )
    return backend.run(call)[0]


def _reference(
    packed: Any,
    code: Any,
    scales: Any,
    coded_scales: Any,
    scale_code: Any,
    offset: Any,
    weight: Any,
    count: int,
    block_shift: int,
    group_shift: int,
) -> None:
    if coded_scales is not None:
        scales = scale_code[coded_scales] * scales.repeat(1 << group_shift)[: len(coded_scales)] + offset
    values = np.stack([code[packed >> 4], code[packed & 15]], axis=1).ravel()[:count]
    weight[...] = (values * scales.repeat(1 << block_shift)[:count]).reshape(weight.shape)
