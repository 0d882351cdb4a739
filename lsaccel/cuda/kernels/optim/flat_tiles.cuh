// The pieces into which the optimizer's kernels cut a flat buffer; see ops/flat_tiles.py.
#pragma once

#include <common/common.cuh>

// Elements [start, end) of parameter `slot`. Its optimizer state lies `shift` elements further on.
struct alignas(16) Tile {
  i64 start, end, slot, shift;

  // Vector accesses count from here; the tile ends within TILE elements of it.
  DEVICE i64 origin() const { return start / CHUNK * CHUNK; }
  DEVICE bool holds(i64 index, int count = 1) const { return index >= start && index + count <= end; }
};

// Without a table, the whole buffer is parameter 0.
DEVICE Tile find_tile(const Tile* tiles, i64 index, i64 size) {
  if (tiles) return tiles[index];
  const i64 start = index * TILE;
  return {start, start + TILE < size ? start + TILE : size, 0, 0};
}
