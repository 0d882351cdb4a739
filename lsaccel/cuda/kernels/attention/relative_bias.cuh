// T5's relative position bias: score += table[bucket(key - query), head], for a table of [BUCKETS, heads].
//
// Bucket b holds the distances from BUCKET_RANGES[2 b] up to, but without, BUCKET_RANGES[2 b + 1]. Distances beyond
// LEAST_DISTANCE or MOST_DISTANCE share the bucket of that bound. Without BUCKETS nothing here generates code.
#pragma once

#include <attention/attention.cuh>

#ifndef BUCKETS
#define BUCKETS 0
#define BUCKET_RANGES 0, 0
#define LEAST_DISTANCE 0
#define MOST_DISTANCE 0
#endif

constexpr bool BIASED = BUCKETS > 0;

// Arrays by distance reach this far past both bounds, so that one clamp serves a whole tile of 16 x 16 scores.
constexpr int MARGIN = 32;
constexpr int DISTANCES = MOST_DISTANCE - LEAST_DISTANCE + 2 * MARGIN;

// The index of a distance in such an array. Those of the 16 distances on either side are its neighbours.
DEVICE int distance_index(int distance) {
  return min(max(distance, LEAST_DISTANCE - MARGIN / 2), MOST_DISTANCE + MARGIN / 2) - LEAST_DISTANCE + MARGIN;
}

// Whether the 16 x 16 tiles whose top left elements are at distances `first` to `last` lie wholly past one bound.
DEVICE bool share_a_bucket(int first, int last) {
  return last <= LEAST_DISTANCE - MARGIN / 2 || first >= MOST_DISTANCE + MARGIN / 2;
}

#if BUCKETS
__constant__ int bucket_ranges[] = {BUCKET_RANGES};
#endif

// The block's first `threads` share the buckets, four lanes to each, and call
// `each(bucket, begin, end)` with its range of indices. Lanes past the last bucket get an empty range.
template <class Each>
DEVICE void for_each_bucket(int threads, Each each) {
#if BUCKETS
  const auto index = [](int distance) { return min(max(distance - LEAST_DISTANCE + MARGIN, 0), DISTANCES); };
  for (int first = threadIdx.x / WARP * 8; first < BUCKETS; first += threads / 4) {
    const int bucket = first + threadIdx.x % WARP / 4, known = min(bucket, BUCKETS - 1);
    each(bucket, index(bucket_ranges[2 * known]), bucket < BUCKETS ? index(bucket_ranges[2 * known + 1]) : 0);
  }
#endif
}

// One head's bias, in shared memory. It is divided by the scale of the scores, so it adds to plain dot products.
struct PositionBias {
  float* by_distance = nullptr;

  // The whole block must call this, and pass a barrier before it reads.
  DEVICE PositionBias(const T* table, int heads, int head) {
    if constexpr (BIASED) {
      __shared__ float values[DISTANCES];
      by_distance = values;
      for_each_bucket(blockDim.x, [&](int bucket, int begin, int end) {
        const float value = begin < end ? to_float(table[bucket * heads + head]) * (1.f / score_scale()) : 0.f;
        for (int i = begin + threadIdx.x % 4; i < end; i += 4) values[i] = value;
      });
    }
  }

  DEVICE float at(int distance) const { return BIASED ? by_distance[distance_index(distance)] : 0.f; }

  // Adds to a warp's 16 x 16 scores, whose top left element is at `distance`. ROWS_ARE_KEYS transposes them.
  template <bool ROWS_ARE_KEYS, class Scores>
  DEVICE void add_to(Scores& scores, int distance) const {
    if constexpr (BIASED) {
      constexpr int SIGN = ROWS_ARE_KEYS ? -1 : 1;
      const int lane = threadIdx.x % WARP;
      const float* own = by_distance + distance_index(distance) + SIGN * (lane % 4 * 2 - lane / 4);
      UNROLL for (int row = 0; row < 2; ++row) {
        UNROLL for (int i = 0; i < 4; ++i) scores.at(row, i) += own[SIGN * (i / 2 * 8 + i % 2 - 8 * row)];
      }
    }
  }
};

// Each lane looks after one diagonal of a 16 x 16 tile: its column minus its row.
DEVICE int own_diagonal() { return int(threadIdx.x % WARP / 4 + threadIdx.x % 4 * 8) - 16; }

// The sum along that diagonal. Shuffles first bring lane 4 r + q those elements of its own columns that lie on
// diagonals r - 16, r - 8, r and r + 8. Then the four lanes with that r exchange their sums.
template <class Scores>
DEVICE float diagonal_sum(Scores& tile) {
  const int r = threadIdx.x % WARP / 4, q = threadIdx.x % 4;
  float sums[4] = {};
  UNROLL for (int i = 0; i < 2; ++i) {
    const int column = 2 * q + i, source = (column - r + 8) % 8 * 4 + q;
    const float below = shuffle(tile.at(1, i), source), above = shuffle(tile.at(0, i + 2), source);
    const float along = shuffle(tile.at(0, i) + tile.at(1, i + 2), source);
    const bool wrapped = column < r;
    sums[0] += wrapped ? below : 0.f;
    sums[1] += wrapped ? along : below;
    sums[2] += wrapped ? above : along;
    sums[3] += wrapped ? 0.f : above;
  }
  return sum_in_turns(sums);
}

// The gradient of one head's bias, from the scores' gradients in a block of WARPS warps. Each warp has its own
// sums by distance, so their order is fixed.
template <int WARPS>
struct BiasGradient {
  float* by_warp = nullptr;

  DEVICE BiasGradient() {
    if constexpr (BIASED) {
      __shared__ float sums[WARPS * DISTANCES];
      by_warp = sums;
      for (int i = threadIdx.x % WARP; i < DISTANCES; i += WARP) sums[threadIdx.x / WARP * DISTANCES + i] = 0.f;
    }
  }

  // Takes a warp's 16 queries x 16 keys, whose top left element is at `distance`.
  template <class Scores>
  DEVICE void add(Scores& d_scores, int distance) const {
    if constexpr (BIASED) {
      float sum = 0.f;
      if (share_a_bucket(distance, distance)) {
        UNROLL for (int i = 0; i < 8; ++i) sum += d_scores.at(i % 2, i / 2);
      } else {
        sum = diagonal_sum(d_scores);
      }
      add_sum(sum, distance);
    }
  }

  // Takes the sum along each lane's own diagonal of such a tile.
  DEVICE void add_sum(float sum, int distance) const {
    sync_warp();
    by_warp[threadIdx.x / WARP * DISTANCES + distance_index(distance) + own_diagonal()] += sum;
  }

  // Writes the head's column of `partials` [BUCKETS, heads]. All WARPS must call it, after a barrier.
  DEVICE void store(float* partials, int heads, int head, float scale) const {
    for_each_bucket(WARPS * WARP, [&](int bucket, int begin, int end) {
      float sum = 0.f;
      for (int i = begin + threadIdx.x % 4; i < end; i += 4) {
        UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += by_warp[warp * DISTANCES + i];
      }
      sum = warp_reduce<4>(sum, Sum());
      if (bucket < BUCKETS && threadIdx.x % 4 == 0) partials[bucket * heads + head] = sum * scale;
    });
  }
};
