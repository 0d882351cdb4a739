// The vocabulary of attention on tensor cores: strips of 16 rows in a warp's registers, and copies of rows
// into shared memory.
#pragma once

#include <attention/relative_bias.cuh>
#include <common/tensor_core.cuh>

constexpr int STRIP = 16;
constexpr int THREADS = TILE_WARPS * WARP;
constexpr int STEPS = HEAD_SIZE / 16;
constexpr int PITCH = HEAD_SIZE + CHUNK;  // so that any eight consecutive rows lie in different banks
constexpr int ROW_LANES = STEPS > 4 ? 16 : STEPS > 2 ? 8 : 2 * STEPS;  // the lanes that copy one row
constexpr int ROWS_AT_ONCE = THREADS / ROW_LANES;
constexpr int NO_ROW = 0x7fffffff;

DEVICE u32 lane_index() { return threadIdx.x % WARP; }

// A lane's part of a [16, 8 * N] matrix of floats. `at` takes the lane's row (0 or 1) and column (0 to 2 N - 1).
template <int N>
struct Accumulator {
  float tiles[N][4] = {};
  DEVICE float& at(int row, int column) { return tiles[column / 2][2 * row + column % 2]; }
};
using Scores = Accumulator<2>;
using Result = Accumulator<2 * STEPS>;

DEVICE int row_in_strip(int row) { return lane_index() / 4 + 8 * row; }
DEVICE int column_in_piece(int column) { return lane_index() % 4 * 2 + column / 2 * 8 + column % 2; }

DEVICE u32 pack(float x, float y) { return pack<T>(x, y); }

struct Range {
  int begin = NO_ROW, end = 0;
  DEVICE bool empty() const { return begin >= end; }
  DEVICE int size() const { return end - begin; }
  DEVICE Range joined(Range other) const { return {min(begin, other.begin), max(end, other.end)}; }
  DEVICE Range part(int start, int most) const { return {start, start + min(most, end - start)}; }
};

DEVICE Range span_of(const int2* spans, Range tile, int offset) {
  int2 span = {};
  if (offset < tile.size()) span = spans[tile.begin + offset];
  return {span.x < span.y ? span.x : NO_ROW, span.x < span.y ? span.y : 0};
}

// One head's columns of a matrix in global memory.
template <class E>
struct Columns {
  E* first;
  u32 row_bytes;

  DEVICE Columns(E* first, u32 stride) : first(first), row_bytes(stride * sizeof(E)) {}
  DEVICE E* at(u32 row, u32 column) const { return (E*)((char*)(first + column) + u64(row) * row_bytes); }
};

// The threads copy ROWS_AT_ONCE rows in each pass, and this thread one chunk of them.
DEVICE int copied_row(int pass) { return pass * ROWS_AT_ONCE + threadIdx.x / ROW_LANES; }
DEVICE int copied_column() { return threadIdx.x % ROW_LANES * CHUNK; }
DEVICE bool copies(int pass, Range rows) { return copied_row(pass) < rows.size() && copied_column() < HEAD_SIZE; }

template <int MOST_ROWS>
DEVICE void start_copy(T* window, Columns<const T> source, Range rows) {
  UNROLL for (int pass = 0; pass * ROWS_AT_ONCE < MOST_ROWS; ++pass) {
    const int row = copied_row(pass), column = copied_column();
    copy_async(window + row * PITCH + column, source.at(rows.begin + row, column), copies(pass, rows));
  }
}

// Transposes 4 x 4 words among the four lanes that share a row.
DEVICE void transpose_in_quad(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
    UNROLL for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 received = shuffle_xor(upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
  }
}

// A strip's result, scaled and rounded.
struct Rounded {
  u32 words[2][2 * STEPS];

  DEVICE Rounded(Result& result, float top_scale, float bottom_scale) {
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      words[0][i] = pack(result.at(0, 2 * i) * top_scale, result.at(0, 2 * i + 1) * top_scale);
      words[1][i] = pack(result.at(1, 2 * i) * bottom_scale, result.at(1, 2 * i + 1) * bottom_scale);
    }
  }

  DEVICE void store(Columns<T> target, Range tile, int strip_start) const {
    UNROLL for (int row = 0; row < 2; ++row) {
      const int offset = strip_start + row_in_strip(row);
      T* to = target.at(tile.begin + offset, lane_index() % 4 * CHUNK);
      UNROLL for (int first = 0; first < 2 * STEPS; first += 4) {
        u32 quad[4];
        UNROLL for (int i = 0; i < 4; ++i) quad[i] = words[row][min(first + i, 2 * STEPS - 1)];
        transpose_in_quad(quad);
        if (offset < tile.size() && first + lane_index() % 4 < 2 * STEPS) {
          store_vector(reinterpret_cast<uint4*>(to + first * CHUNK), {quad[0], quad[1], quad[2], quad[3]});
        }
      }
    }
  }

  // Adds the sums of columns 2 * lane and the next to sums[0] and sums[1]; sums[2] and sums[3] are 64 further on.
  DEVICE void add_column_sums(float (&sums)[4]) const {
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      const u32 ones = lane_index() / 4 == i % 8 ? pack(1.f, 1.f) : 0;
      const Fragment into_row_i = i < 8 ? Fragment{{ones, 0, ones, 0}} : Fragment{{0, ones, 0, ones}};
      multiply_add<T>(sums, into_row_i, transpose_matrix(words[0][i]), transpose_matrix(words[1][i]));
    }
  }

  DEVICE void store_column_sums(float* target) const {
    float sums[4] = {};
    add_column_sums(sums);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int column = 2 * lane_index() + half * 64;
      if (column < HEAD_SIZE) *reinterpret_cast<float2*>(target + column) = {sums[2 * half], sums[2 * half + 1]};
    }
  }
};

// Takes a lane's share of a row's `total` weight. Writes its log_sum_exp to `target`, unless that is null, and
// returns what to multiply its result by.
DEVICE float finish_softmax(float peak, float total, bool empty, const PairDropout& dropout, float* target) {
  total = warp_reduce<4>(total, Sum());
  if (lane_index() % 4 == 0 && target) *target = empty ? 0.f : (peak + __log2f(total)) * LN_2;
  return empty ? 0.f : fast_divide(dropout.scale, total);
}

// What the backward pass needs to know of a query.
struct alignas(16) QueryFacts {
  float normalizer;  // log_sum_exp in base 2
  float delta;       // without dropout's scale, which is applied to the sums
  u32 word;
};

DEVICE float weight_of(float score, const QueryFacts& facts) {
  return fast_exp2(score * (score_scale() * LOG2_E) - facts.normalizer);
}
