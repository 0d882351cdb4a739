// Decays within a chunk. With G the running sum of the log-decays, row i sees row j <= i through exp(G_i - G_j).
// A matrix product needs that as exp(G_i - G_r) exp(G_r - G_j) for some row r, and neither factor may overflow.
//
// So the chunk is cut into the largest blocks in which G stays near its value at the block's middle, and one
// product gives the pairs within blocks. Mild decays make that the whole chunk. Then blocks are joined in twos
// until one is left: a further product gives the pairs across each join, where both factors are at most one.
#pragma once

#include <linear_attention/chunks.cuh>
#include <linear_attention/gates.cuh>

static_assert(STRIPS == 1, "four threads share a column");
constexpr int QUARTER = TILE / 4;

template <class E> constexpr float LARGEST_EXPONENT = 40.f;
template <> constexpr float LARGEST_EXPONENT<__half> = 5.f;

DEVICE float2 fast_exp2(float2 x) { return {fast_exp2(x.x), fast_exp2(x.y)}; }

// Running sums down the columns of a tile, or up them. `value(row, column)` is summed, and `use(row, column, sum)`
// takes the results. The whole block must call it.
template <bool UPWARD, class Value, class Use>
DEVICE void running_sums(Value value, Use use) {
  __shared__ float totals[4][TILE];
  const int column = threadIdx.x % TILE, quarter = threadIdx.x / TILE;
  const auto row = [&](int i) { return UPWARD ? TILE - 1 - (quarter * QUARTER + i) : quarter * QUARTER + i; };
  float sums[QUARTER], sum = 0.f;
  UNROLL for (int i = 0; i < QUARTER; ++i) sums[i] = sum += value(row(i), column);
  totals[quarter][column] = sum;
  __syncthreads();
  float before = 0.f;
  UNROLL for (int other = 0; other < 3; ++other) before += other < quarter ? totals[other][column] : 0.f;
  UNROLL for (int i = 0; i < QUARTER; ++i) use(row(i), column, before + sums[i]);
  __syncthreads();
}

// Fills `sums` with G in base 2. A sentence's first row has no state to decay.
DEVICE void sum_log_decays(float* sums, const T* gates, Marks marks, float gate_scale) {
  const u64 decaying = marks.real & ~marks.starts;
  running_sums<false>(
      [&](int row, int column) {
        const float log2_decay = log2_decay_of(to_float(gates[row * PITCH + column]), gate_scale);
        return decaying >> row & 1 ? log2_decay : 0.f;
      },
      [&](int row, int column, float sum) { sums[row * PITCH + column] = sum; });
}

// The decay from the entering state to a row.
DEVICE float2 decay_since_entry(const float* sums, Marks marks, int pair) {
  return marks.sees_entering_state(row_of(pair)) ? fast_exp2(read_pair(sums, pair)) : float2{};
}

// The decay from a row to the leaving state.
DEVICE float2 decay_until_exit(const float* sums, Marks marks, int pair) {
  const float2 exponent = read_pair(sums, pair, TILE - 1) - read_pair(sums, pair);
  return marks.reaches_leaving_state(row_of(pair)) ? fast_exp2(exponent) : float2{};
}

// Scales the scores whose query sees their key, and clears the others.
DEVICE void keep_visible(Accumulator& scores, Marks marks, float scale) {
  UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
    const u64 seen = marks.rows_seen_by(row_of(pair)) >> column_of(pair);
    const float2 scaled = scores.get(pair) * scale;
    scores.set(pair, {seen & 1 ? scaled.x : 0.f, seen & 2 ? scaled.y : 0.f});
  }
}

// One product's share of the pairs of rows.
struct Level {
  int size;     // of the blocks
  bool joined;  // only the pairs from a block's first half to its second

  DEVICE float2 exponent(const float* sums, int pair) const {
    const int middle = (row_of(pair) & -size) + (size - 1) / 2;
    return read_pair(sums, pair) - read_pair(sums, pair, middle);
  }
  DEVICE float2 query_factor(const float* sums, int pair) const {
    return joined && !(row_of(pair) & size / 2) ? float2{} : fast_exp2(exponent(sums, pair));
  }
  DEVICE float2 key_factor(const float* sums, int pair) const {
    return joined && (row_of(pair) & size / 2) ? float2{} : fast_exp2(exponent(sums, pair) * -1.f);
  }

  DEVICE float2 within_blocks(float2 scores, int pair) const {
    const int differing = row_of(pair) ^ column_of(pair);
    return {differing < size ? scores.x : 0.f, (differing ^ 1) < size ? scores.y : 0.f};
  }

  DEVICE bool exists() const { return size <= TILE; }
  DEVICE Level next() const { return {2 * size, true}; }
};

// The whole block must call it.
DEVICE Level first_level(const float* sums) {
  for (Level level = {TILE, false};; level.size /= 2) {
    float largest = 0.f;
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      const float2 exponent = level.exponent(sums, pair);
      largest = fmaxf(largest, fmaxf(fabsf(exponent.x), fabsf(exponent.y)));
    }
    if (!__syncthreads_or(largest > LARGEST_EXPONENT<T>)) return level;
  }
}
