// norm = sqrt(sum of gradients^2), in a fixed order.
//
// square_sums: gradients [size] -> sums [tiles]; a block a tile, with all its loads in flight at once.
// gradient_norm: sums [count] -> norm [1]; one block.
// Sums are doubles, so the norm is finite whenever every gradient is.
#include <optim/flat_tiles.cuh>

// Thread 0 gets the result.
DEVICE double block_sum(double value) {
  __shared__ double warp_sums[THREADS / WARP];
  UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / WARP; ++warp) value += warp_sums[warp];
  }
  return value;
}

DEVICE Packed<T> load_chunk(const T* gradients, const Tile& tile, i64 index) {
  if (tile.holds(index, CHUNK)) return *reinterpret_cast<const Packed<T>*>(gradients + index);
  Chunk chunk;
  UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] = tile.holds(index + i) ? to_float(gradients[index + i]) : 0.f;
  return narrow<T>(chunk);
}

KERNEL(THREADS) square_sums(const T* gradients, const Tile* tiles, const int* groups, i64 size, double* sums) {
  constexpr int CHUNKS = (TILE + THREADS * CHUNK - 1) / (THREADS * CHUNK);
  const Tile tile = find_tile(tiles, blockIdx.x, size);
  double sum = 0.0;
  if (!groups || groups[tile.slot] >= 0) {
    Packed<T> packed[CHUNKS];
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      packed[c] = load_chunk(gradients, tile, tile.origin() + (c * THREADS + threadIdx.x) * CHUNK);
    }
    float quick = 0.f;
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      const Chunk chunk = packed[c].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) quick = fmaf(chunk[i], chunk[i], quick);
    }
    sum = quick;
    // Doubles are slow on most cards, so a thread squares in them only after floats have overflowed.
    if (quick > -LOWEST) {
      sum = 0.0;
      for (int c = 0; c < CHUNKS; ++c) {
        const Chunk chunk = load_chunk(gradients, tile, tile.origin() + (c * THREADS + threadIdx.x) * CHUNK).widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) sum += double(chunk[i]) * chunk[i];
      }
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

KERNEL(THREADS) gradient_norm(const double* sums, i64 count, double* norm) {
  constexpr int IN_FLIGHT = 16;
  double sum = 0.0;
  for (i64 first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
    double parts[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) parts[i] = first + i * THREADS < count ? sums[first + i * THREADS] : 0.0;
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) sum += parts[i];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) *norm = sqrt(sum);
}
