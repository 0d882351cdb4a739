// What a decoder keeps of each hypothesis besides its sublayers' states.
#include <common/common.cuh>

// Each row takes over its parent's line of the ancestry table [2, most_rows, steps], and adds its new entry.
// The halves take turns, so that no line is overwritten while another row copies it. A warp takes a row.
KERNEL(THREADS) extend_ancestry(const int* index, const int* parents, const int* entries, int* ancestry, i64 rows,
                                i64 most_rows, i64 steps) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP;
  if (row >= rows || parents[row] < 0) return;
  const int last = *index;
  const int* before = ancestry + ((~last & 1) * most_rows + parents[row]) * steps;
  int* line = ancestry + ((last & 1) * most_rows + row) * steps;
  for (int j = threadIdx.x % WARP; j <= last; j += WARP) line[j] = j < last ? before[j] : entries[row];
}

// weights[places[row]] = share * the mean over the first `used` heads of softmax(scores[row, head]), with zeros
// past the row's source; `add` adds it instead. scores is [rows, heads, most_keys].
// A block takes a row, and dynamic memory holds 2 * used floats.
KERNEL(THREADS) mean_attention(const float* scores, const int* sources, const int* places, float* weights, i64 heads,
                               i64 used, i64 most_keys, i64 add, float share) {
  const i64 row = blockIdx.x, place = places ? places[row] : row;
  if (place < 0) return;
  const int count = sources[2 * row + 1] - sources[2 * row];
  float* statistics = reinterpret_cast<float*>(dynamic_shared());
  scores += row * heads * most_keys;
  constexpr int LANES = 8;  // for a head, so that all heads of a usual model are in flight at once
  for (int first = 0; first < used; first += THREADS / LANES) {
    const int head = first + threadIdx.x / LANES, end = head < used ? count : 0;
    float top = LOWEST, total = 0.f;
    for (int j = threadIdx.x % LANES; j < end; j += LANES) top = fmaxf(top, scores[head * most_keys + j]);
    top = warp_reduce<LANES>(top, Max());
    for (int j = threadIdx.x % LANES; j < end; j += LANES) {
      total += fast_exp2((scores[head * most_keys + j] - top) * LOG2_E);
    }
    total = warp_reduce<LANES>(total, Sum());
    if (head < used && threadIdx.x % LANES == 0) {
      statistics[2 * head] = top, statistics[2 * head + 1] = share / (total * used);
    }
  }
  __syncthreads();
  for (int j = threadIdx.x; j < most_keys; j += THREADS) {
    float mean = add ? weights[place * most_keys + j] : 0.f;
    for (int head = 0; head < (j < count ? used : 0); ++head) {
      mean += fast_exp2((scores[head * most_keys + j] - statistics[2 * head]) * LOG2_E) * statistics[2 * head + 1];
    }
    weights[place * most_keys + j] = mean;
  }
}
