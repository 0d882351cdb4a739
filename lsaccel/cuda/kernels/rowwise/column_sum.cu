// Sums over the rows of x [rows, width], in two launches: partial sums by block, then their total.
#include <common/tiles.cuh>

template <bool WHOLE>
DEVICE Chunk sum_rows(const T* x, const Tile& tile, i64 rows, i64 width) {
  constexpr int ITEMS = WHOLE ? 4 : 1;
  Chunk sums = {};
  for (i64 first = tile.first_row; first < rows; first += ITEMS * tile.row_stride) {
    Packed<T> loaded[ITEMS] = {};
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const i64 row = first + item * tile.row_stride;
      if (row < rows) loaded[item] = load<WHOLE>(x + row * width, tile.column, width);
    }
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const Chunk chunk = loaded[item].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) sums[i] += chunk[i];
    }
  }
  return sums;
}

KERNEL(TILE_THREADS, 4) column_partials(const T* x, float* partials, i64 rows, i64 width) {
  const Tile tile;
  const Chunk sums = width % CHUNK == 0 ? sum_rows<true>(x, tile, rows, width) : sum_rows<false>(x, tile, rows, width);
  tile.write_partials(sums, partials, width);
}

constexpr int COLUMNS = 16, LANES = 32;

// partials is [parts, gridDim.y * width]. A block totals 16 columns of gradient blockIdx.y, whose bit
// in `filled` says to add to it rather than overwrite it.
KERNEL(COLUMNS * LANES) add_partials(const float* partials, T* first, T* second, T* third, i64 parts, i64 width,
                                     i64 filled) {
  T* gradient = blockIdx.y == 0 ? first : blockIdx.y == 1 ? second : third;
  if (!gradient) return;
  __shared__ float by_lane[LANES][COLUMNS];
  const int lane = threadIdx.x / COLUMNS;
  const i64 column = i64(blockIdx.x) * COLUMNS + threadIdx.x % COLUMNS;
  float total = 0.f;
  if (column < width) {
    _Pragma("unroll 4") for (i64 part = lane; part < parts; part += LANES) {
      total += partials[(part * gridDim.y + blockIdx.y) * width + column];
    }
  }
  by_lane[lane][threadIdx.x % COLUMNS] = total;
  __syncthreads();
  if (lane > 0 || column >= width) return;
  UNROLL for (int other = 1; other < LANES; ++other) total += by_lane[other][threadIdx.x];
  if (filled >> blockIdx.y & 1) total += to_float(gradient[column]);
  gradient[column] = from_float<T>(total);
}
