"""The geometry of product/pipeline.cuh."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import Backend, Call, Tensor

BOX = 64
TILE_HEIGHT, TILE_WIDTH = 2 * BOX, 4 * BOX
WARP_ROWS = 16
TILE_WARPS = TILE_HEIGHT // WARP_ROWS

_STAGES = 3
_TILE = TILE_HEIGHT * TILE_WIDTH
# The ring, an outgoing tile and its dropout mask. Two kilobytes more hold the barriers and align the buffers.
_SHARED_MEMORY = 2 * _STAGES * BOX * (TILE_HEIGHT + TILE_WIDTH) + 2 * _TILE + _TILE // 8 + 2048


def has_pipeline(backend: Backend, tensor: Tensor) -> bool:
    return backend.device.tensor_maps and backend.dtype(tensor) in ("float16", "bfloat16")


def pipeline_call(
    variant: Kernel,
    grid: tuple[int, ...],
    args: Sequence[Any],
    boxes: Mapping[int, int],
    reference: Callable[..., None],
) -> Call:
    return Call(variant, grid, 32 * (TILE_WARPS + 4), args, reference, _SHARED_MEMORY, boxes)
