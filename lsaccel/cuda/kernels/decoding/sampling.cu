// Draws each row's next token from its candidates, values [rows, width], with probabilities exp(value).
//
// Top-k and top-p each keep the values from some threshold up. That threshold is found bit by bit, so nothing is
// sorted. The draw is a race: each candidate has an exponential waiting time, divided by its probability, and the
// earliest wins. A block takes a row.
#include <common/random.cuh>
#include <decoding/search.cuh>

// Orders values as `key_of` does, and is 0 for one that cannot be drawn.
DEVICE u32 rank_of(float value) { return key_of(value, 0) >> 32; }

// Without `tokens`, a value's column is its token. The result is the first of a row's `slices` places in `drawn_values`
// and `drawn_tokens`. `statistics` are as `best_tokens` wrote them, and give the sum of which top-p is a share.
KERNEL(THREADS) draw_token(const float* statistics, const float* values, const int* tokens, const int* index,
                           const int* slots, const int* entries, const u64* seed, float* drawn_values,
                           int* drawn_tokens, i64 slices, i64 width, i64 top_k, float top_p) {
  const i64 row = blockIdx.x;
  statistics += row * slices * 2, values += row * width, drawn_values += row * slices, drawn_tokens += row * slices;
  for (int slice = threadIdx.x; slice < slices; slice += THREADS) {
    drawn_values[slice] = minus_infinity(), drawn_tokens[slice] = -1;
  }
  if (entries[row] < 0) return;

  __shared__ float scratch[2][THREADS / WARP];
  int turn = 0;
  const auto reduce = [&](auto op, float start, auto term) {
    float result[1] = {start};
    _Pragma("unroll 16") for (int column = threadIdx.x; column < int(width); column += THREADS) {
      result[0] = op(result[0], term(values[column]));
    }
    group_reduce<THREADS>(result, op, scratch[turn++ & 1]);
    return result[0];
  };
  const auto sum_from = [&](u32 least, auto weight) {
    return reduce(Sum(), 0.f, [&](float value) { return rank_of(value) >= least ? weight(value) : 0.f; });
  };
  // The highest rank from which the weights add up to `enough`, or 1 if there is none.
  const auto threshold = [&](float enough, auto weight) {
    u32 least = 0;
    for (u32 bit = 1u << 31; bit; bit >>= 1) least |= sum_from(least | bit, weight) >= enough ? bit : 0;
    return max(least, 1u);
  };

  const float top = reduce(Max(), LOWEST, [](float value) { return value; });
  const auto probability = [&](float value) { return fast_exp2((value - top) * LOG2_E); };
  u32 least = top_k > 0 ? threshold(top_k, [](float) { return 1.f; }) : 1;
  if (top_p < 1.f) {
    float total = top_k > 0 ? sum_from(least, probability) : 0.f;
    for (int slice = 0; top_k == 0 && slice < slices; ++slice) {
      total += statistics[2 * slice + 1] * probability(statistics[2 * slice]);
    }
    least = max(least, threshold(fmaxf(top_p * total, 1.f), probability));  // the best alone weighs 1
  }

  // The random numbers follow the sentence and the token, wherever the two lie in the batch.
  u64 best = 0;
  for (int column = threadIdx.x; column < int(width); column += THREADS) {
    if (rank_of(values[column]) < least) continue;
    const u32 token = tokens ? tokens[row * width + column] : column;
    const u32 bits = philox(*seed, *index, u64(slots[row]) << 32 | token).words[0];
    const float uniform = fminf((float(bits) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    best = max(best, key_of(values[column] - top - logf(-log1pf(-uniform)), column));
  }
  visit_best<THREADS>(best, [](u64) { return u64(0); }, [&](int, u64 key) {
    const int column = index_in(key);
    if (threadIdx.x == 0) *drawn_values = values[column], *drawn_tokens = tokens ? tokens[row * width + column] : column;
    return false;
  });
}
