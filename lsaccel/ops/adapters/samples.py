"""The adapters' kernels, for the catalogue."""

from __future__ import annotations

import numpy as np

from lsaccel.ops.adapters.four_bit import FourBit, unpack
from lsaccel.ops.adapters.low_rank import PART_ROWS, LowRank
from lsaccel.ops.contract import Backend, Parameter, Tensor, wide
from lsaccel.ops.sample_inputs import ROWS, Inputs, Sizes

_RANK = 16


def low_rank(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    """Adapters on the queries and values of one product."""
    width, masks = sizes.width, inputs.dropout()
    shapes = (2 * _RANK, width), (2 * width, _RANK)
    down, up = (Parameter(inputs.normal(*shape, dtype=wide(inputs.dtype))) for shape in shapes)
    adapters, x = LowRank(down, up, 0.01, masks.rate, stacked=2, step=2 * width), inputs.normal(ROWS, width)
    y, low = adapters.forward(backend, x, inputs.normal(ROWS, 3 * width), masks)
    d_x = adapters.backward(backend, x, low, inputs.normal(ROWS, 3 * width), inputs.normal(ROWS, width), masks)
    # Enough rows to be summed in parts, for an adapter that is narrow enough to check quickly.
    square = inputs.normal(_RANK, _RANK, dtype=wide(inputs.dtype))
    narrow = LowRank(Parameter(square), Parameter(square))
    x, d_y = (inputs.normal(PART_ROWS + 1, _RANK) for _ in range(2))
    narrow.backward(backend, x, inputs.normal(1, PART_ROWS + 1, _RANK), d_y, None, masks)
    return [narrow.up.gradient, y, d_x, down.gradient, up.gradient]


def four_bit(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    packed = Parameter(inputs.tensor(np.arange(5 * 64) * 37 % 256, "uint8"))
    code, scales = (Parameter(inputs.normal(size, dtype="float32")) for size in (16, 10))
    return [unpack(backend, FourBit((5, 128), packed, code, 64, scales), inputs.dtype)]
