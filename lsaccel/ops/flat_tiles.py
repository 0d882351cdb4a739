"""Cuts the parameters of a flat buffer into tiles, so that one launch can treat each in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lsaccel.ops.contract import CHUNK, Backend, Size, Tensor, ceil_div, expect

TILE = 8192  # the most elements in a tile


class Tiling(NamedTuple):
    """`table` has a row `start, end, slot, shift` for each tile; `Tile` in optim/flat_tiles.cuh.

    Optimizer state is packed without the buffer's other contents, such as frozen parameters:
    a slot's begins at `state_starts[slot]`, which is its start in the buffer plus `shift`.
    """

    table: np.ndarray
    state_starts: list[int]
    state_size: int


def cut_into_tiles(ranges: Sequence[tuple[int, int]]) -> Tiling:
    """Tiles for ranges `(start, length)` that do not overlap. Each range's position is its slot."""
    tables, state_starts, state_size = [np.empty((0, 4), np.int64)], [], 0
    for slot, (start, length) in enumerate(ranges):
        origin, end = start - start % CHUNK, start + length
        state_size += -state_size % (4 * CHUNK)  # whole cache lines
        shift = state_size - origin
        state_starts.append(start + shift)
        state_size = end + shift
        origins = np.arange(origin, end if length else origin, TILE, dtype=np.int64)
        columns = np.broadcast_arrays(np.maximum(origins, start), np.minimum(origins + TILE, end), slot, shift)
        tables.append(np.stack(columns, axis=1))
    return Tiling(np.concatenate(tables), state_starts, state_size)


def count_tiles(backend: Backend, tiles: Tensor | None, size: Size) -> Size:
    """The number of tiles in a table on the device or, without one, in a whole buffer of `size`."""
    expect(backend, "tiles", tiles, (None, 4), "int64")
    return ceil_div(size, TILE) if tiles is None else backend.shape(tiles)[0]


def list_tiles(tiles: np.ndarray | None, size: int) -> list[list[int]]:
    """The rows of a table, for references."""
    return (cut_into_tiles([(0, size)]).table if tiles is None else tiles).tolist()
