// The thread mapping of kernels that walk down a matrix and may sum its columns. A warp covers 256
// columns of one row; a block's eight warps cover eight rows, and the grid strides down from there.
#pragma once

#include <common/common.cuh>

constexpr int TILE_ROWS = 8;
constexpr int TILE_THREADS = TILE_ROWS * WARP;

struct Tile {
  i64 column, first_row, row_stride;

  DEVICE Tile()
      : column((i64(blockIdx.x) * WARP + threadIdx.x % WARP) * CHUNK),
        first_row(i64(blockIdx.y) * TILE_ROWS + threadIdx.x / WARP),
        row_stride(i64(gridDim.y) * TILE_ROWS) {}

  // Adds up the sums of the block's warps into row blockIdx.y of `partials`, whose rows hold `vectors` such sums.
  DEVICE void write_partials(const Chunk& sums, float* partials, i64 width, int vectors = 1) const {
    __shared__ float by_warp[TILE_ROWS][WARP * (CHUNK + 1)];
    UNROLL for (int i = 0; i < CHUNK; ++i) by_warp[threadIdx.x / WARP][threadIdx.x % WARP * (CHUNK + 1) + i] = sums[i];
    __syncthreads();
    float total = 0.f;
    UNROLL for (int warp = 0; warp < TILE_ROWS; ++warp) total += by_warp[warp][threadIdx.x + threadIdx.x / CHUNK];
    const i64 own_column = i64(blockIdx.x) * TILE_THREADS + threadIdx.x;
    if (own_column < width) partials[blockIdx.y * vectors * width + own_column] = total;
  }
};
