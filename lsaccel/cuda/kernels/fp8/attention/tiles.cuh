// The last two launches of fp8/attention/cast.cuh, for kernels with a block for each head (blockIdx.x) and tile
// (blockIdx.y).
#pragma once

#if SWEEPS || HEAD_SIZE > 64
#include <fp8/attention/strip_cast.cuh>
template <class Format> using CastFor = StripCast<Format>;
#else
#include <fp8/attention/tile_cast.cuh>
template <class Format> using CastFor = TileCast<Format>;
#endif

// `compute(head, index)` hands a tile to `cast`. AGAIN makes it the last launch, which has fewer blocks, since they
// usually find nothing to do.
template <bool AGAIN, class Cast, class Compute>
DEVICE void cast_tiles(Cast& cast, float* scale, u32 heads, u32 tiles, Compute compute) {
  if constexpr (!AGAIN) {
    compute(blockIdx.x, blockIdx.y), cast.finish_tile(blockIdx.x, blockIdx.y);
    cast.note_largest();
  } else if (!cast.settles(scale)) {
    for (u32 item = blockIdx.x; item < heads * tiles; item += gridDim.x) {
      compute(item % heads, item / heads), cast.finish_tile(item % heads, item / heads);
      __syncthreads();
    }
  }
}
