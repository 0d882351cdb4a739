// Which tiles a block of attention/hopper/pipeline.cuh takes.
//
// Tiles differ widely in their work, so a block takes the next one whenever it is ready for it. No result depends on
// who takes which. Blocks that run together have neighbouring tiles of HEADS_AT_ONCE heads, so that the rows they read
// stay in the L2 cache.
//
// With a position bias, a block sums the bias's gradient over its tiles, which must therefore be the same in every
// run. It takes every gridDim.x-th one. HEADS_AT_ONCE is then all heads and divides the grid, so it keeps its head.
#pragma once

#include <attention/hopper/own_rows.cuh>

// It lies in shared memory. The copying warpgroup may be two tiles ahead of the others.
struct TileQueue {
  u32 items[2];
  PhaseBarrier posted[2], read[2];

  DEVICE void initialize() {
    UNROLL for (int i = 0; i < 2; ++i) posted[i].initialize(1), read[i].initialize(BLOCK_THREADS / WARP);
  }

  // Calls `visit(tile, head)` for the block's share of the work. Every warp must call this.
  template <bool COPYING, class Visit>
  DEVICE void for_each(int* handed_out, u32 tiles, u32 heads, Visit visit) {
    for (u32 item = blockIdx.x, round = 0; item < tiles * heads; ++round) {
      const u32 position = item / HEADS_AT_ONCE;
      visit(position % tiles, position / tiles * HEADS_AT_ONCE + item % HEADS_AT_ONCE);
      sync_warp();
      item = BIASED ? item + gridDim.x : next(handed_out, round, COPYING && warp_index() == TILE_WARPS);
    }
  }

  DEVICE u32 next(int* handed_out, u32 round, bool fetches) {
    const u32 slot = round % 2, phase = round / 2;
    if (fetches) {
      read[slot].wait(phase - 1);
      if (lane_index() == 0) items[slot] = gridDim.x + atomicAdd(handed_out, 1);
      posted[slot].arrive();
    }
    posted[slot].wait(phase);
    const u32 item = shuffle(items[slot], 0);
    read[slot].arrive();
    return item;
  }
};
