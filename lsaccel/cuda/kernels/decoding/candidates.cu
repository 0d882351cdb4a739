// From logits [rows, stride] to each hypothesis' best next tokens, in one pass over them.
#include <decoding/search.cuh>

constexpr int VALUES = 32;  // for each thread, so that one word says which of them are banned
constexpr int SLICE = THREADS * VALUES;

DEVICE float log_sum_exp(const float* statistics, int slices) {
  float top = LOWEST, sum = 0.f;
  for (int slice = 0; slice < slices; ++slice) top = fmaxf(top, statistics[2 * slice]);
  for (int slice = 0; slice < slices; ++slice) sum += statistics[2 * slice + 1] * expf(statistics[2 * slice] - top);
  return top + logf(sum);
}

// A block takes SLICE logits of a row. It writes their largest and the sum of exp(logit - largest) to statistics
// [rows, slices, 2], and the `count` best that the rules allow to values and tokens [rows, slices, count].
// Ranking within a row needs no softmax, so the blocks of a row do not wait for one another.
// Without `tokens`, `count` is SLICE, and `values` gets every logit in its own column.
// The repetition penalty acts on logits, or on log-probabilities if an earlier pass's `plain_statistics` are given.
KERNEL(THREADS) best_tokens(const T* logits, const int* index, const int* entries, const int* ancestry,
                            const Link* links, const int* slots, const Sentence* sentences, const int* prefixes,
                            const int* banned, const float* plain_statistics, float* statistics, float* values,
                            int* tokens, i64 stride, i64 vocabulary, i64 beam, i64 count, i64 most_rows, i64 steps,
                            i64 prefix_stride, i64 bans, i64 ban_width, i64 special_step, i64 special_bans, i64 end,
                            i64 last_token, i64 least_tokens, i64 ngram, i64 free_forcing, i64 renormalise,
                            i64 penalised, float penalty, float temperature, float repetition_penalty) {
  const i64 row = blockIdx.x, part = row * gridDim.y + blockIdx.y;
  const int first = blockIdx.y * SLICE, thread = threadIdx.x;
  for (int rank = thread; rank < count; rank += THREADS) {
    values[part * count + rank] = minus_infinity();
    if (tokens) tokens[part * count + rank] = -1;
  }
  const int step = *index, number = slots[blockIdx.x / u32(beam)];
  if (entries[row] < 0) {
    if (thread < 2) statistics[2 * part + thread] = 0.f;
    return;
  }
  const auto token_of = [&](int item) { return first + (item / CHUNK * THREADS + thread) * CHUNK + item % CHUNK; };
  Packed<T> loaded[VALUES / CHUNK];
  UNROLL for (int i = 0; i < VALUES / CHUNK; ++i) {
    loaded[i] = load<true>(logits + row * stride, token_of(i * CHUNK), stride);
  }

  const Sentence sentence = sentences[number];
  __shared__ u32 masks[THREADS], repeats[THREADS];
  masks[thread] = repeats[thread] = 0;
  __syncthreads();
  const auto mark_in = [&](u32* words, int token) {
    const u32 place = token - first, chunk = place / CHUNK;
    if (place < SLICE) atomicOr(&words[chunk % THREADS], 1u << (chunk / THREADS * CHUNK + place % CHUNK));
  };
  const auto mark = [&](int token) { mark_in(masks, token); };
  int forced = step < sentence.prefix_width ? prefixes[number * prefix_stride + step] : -1;
  if (step + 1 >= sentence.most_tokens && last_token >= 0) forced = last_token;
  if (forced >= 0) {
    if (thread == 0) mark(forced);
  } else {
    const int* line = ancestry + ((step & 1) * most_rows + row) * steps;
    const auto earlier = [&](int position) { return links[line[position]].token; };
    if (thread == 0 && step >= sentence.prefix_width && step < least_tokens) mark(end);
    for (int ban = thread; ban < bans + (step == special_step ? special_bans : 0); ban += THREADS) {
      const int* last = banned + (ban + 1) * ban_width - 1;
      bool matches = true;
      for (int back = 1; matches && back < ban_width && last[-back] >= 0; ++back) {
        matches = back <= step + 1 && earlier(step + 1 - back) == last[-back];
      }
      if (matches) mark(*last);
    }
    for (int last = ngram - 1 + thread; ngram > 0 && last <= step; last += THREADS) {
      bool matches = true;
      for (int back = 1; matches && back < ngram; ++back) matches = earlier(last - back) == earlier(step + 1 - back);
      if (matches) mark(earlier(last));
    }
    for (int position = thread; repetition_penalty != 1.f && position <= step; position += THREADS) {
      mark_in(repeats, earlier(position));
    }
  }
  __syncthreads();
  const u32 mask = forced >= 0 ? ~masks[thread] : masks[thread];

  float own[VALUES];
  const float factor = 1.f / temperature;
  UNROLL for (int i = 0; i < VALUES / CHUNK; ++i) {
    const Chunk chunk = loaded[i].widen();
    UNROLL for (int j = 0; j < CHUNK; ++j) own[i * CHUNK + j] = chunk[j] * factor;
  }
  if (first + SLICE > vocabulary) {
    UNROLL for (int item = 0; item < VALUES; ++item) own[item] = token_of(item) < vocabulary ? own[item] : minus_infinity();
  }
  const auto apply_rules = [&] {
    if (const u32 repeated = repeats[thread]) {
      const float zero = plain_statistics ? log_sum_exp(plain_statistics + 2 * row * gridDim.y, gridDim.y) : 0.f;
      const float reciprocal = 1.f / repetition_penalty;
      UNROLL for (int item = 0; item < VALUES; ++item) {
        const float score = own[item] - zero;
        if (repeated >> item & 1) own[item] = zero + score * (score < 0.f ? repetition_penalty : reciprocal);
      }
    }
    if (mask == 0 && u32(penalised - first) / CHUNK % THREADS != thread) return;
    UNROLL for (int item = 0; item < VALUES; ++item) {
      own[item] = mask >> item & 1 ? minus_infinity() : token_of(item) == int(penalised) ? own[item] - penalty : own[item];
    }
  };
  const bool rules_first = renormalise || (forced >= 0 && free_forcing);
  if (rules_first) apply_rules();
  __shared__ float scratch[2][THREADS / WARP];
  float top[1] = {LOWEST}, total[1] = {0.f};
  UNROLL for (int item = 0; item < VALUES; ++item) top[0] = fmaxf(top[0], own[item]);
  group_reduce<THREADS>(top, Max(), scratch[0]);
  UNROLL for (int item = 0; item < VALUES; ++item) total[0] += fast_exp2((own[item] - top[0]) * LOG2_E);
  group_reduce<THREADS>(total, Sum(), scratch[1]);
  if (thread == 0) statistics[2 * part] = top[0], statistics[2 * part + 1] = total[0];
  if (!rules_first) apply_rules();

  if (!tokens) {
    UNROLL for (int i = 0; i < VALUES / CHUNK; ++i) {
      Chunk chunk;
      UNROLL for (int j = 0; j < CHUNK; ++j) chunk[j] = own[i * CHUNK + j];
      store<true>(values + part * SLICE, token_of(i * CHUNK) - first, SLICE, chunk);
    }
    return;
  }

  int best_item = 0;
  const auto best = [&] {
    float value = minus_infinity();
    UNROLL for (int item = 0; item < VALUES; ++item) {
      if (own[item] > value) value = own[item], best_item = item;
    }
    return key_of(value, token_of(best_item));
  };
  const auto after = [&](u64) {
    UNROLL for (int item = 0; item < VALUES; ++item) own[item] = item == best_item ? minus_infinity() : own[item];
    return best();
  };
  visit_best<THREADS>(best(), after, [&](int rank, u64 key) {
    if (thread == 0) values[part * count + rank] = value_in(key), tokens[part * count + rank] = index_in(key);
    return rank + 1 < count;
  });
}

// mixed = log(exp(mixed) + softmax(logits / temperature)), or without `add` the second term alone. This sums an
// ensemble's probabilities. A block takes a row.
KERNEL(THREADS) mix_probabilities(const T* logits, const int* entries, float* mixed, i64 stride, i64 vocabulary,
                                  i64 add, float temperature) {
  if (entries[blockIdx.x] < 0) return;
  logits += blockIdx.x * stride, mixed += blockIdx.x * stride;
  const auto for_each_chunk = [&](auto each) {
    for (i64 column = threadIdx.x * CHUNK; column < vocabulary; column += THREADS * CHUNK) {
      Chunk chunk = load<true>(logits, column, stride).widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] = column + i < vocabulary ? chunk[i] / temperature : minus_infinity();
      each(column, chunk);
    }
  };
  __shared__ float scratch[2][THREADS / WARP];
  float top[1] = {LOWEST}, total[1] = {0.f};
  for_each_chunk([&](i64, Chunk chunk) {
    UNROLL for (int i = 0; i < CHUNK; ++i) top[0] = fmaxf(top[0], chunk[i]);
  });
  group_reduce<THREADS>(top, Max(), scratch[0]);
  for_each_chunk([&](i64, Chunk chunk) {
    UNROLL for (int i = 0; i < CHUNK; ++i) total[0] += fast_exp2((chunk[i] - top[0]) * LOG2_E);
  });
  group_reduce<THREADS>(total, Sum(), scratch[1]);
  const float log_total = logf(total[0]);
  for_each_chunk([&](i64 column, Chunk chunk) {
    UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] = chunk[i] - top[0] - log_total;
    if (add) {
      const Chunk before = load<true>(mixed, column, stride).widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) {
        const float larger = fmaxf(fmaxf(chunk[i], before[i]), LOWEST);
        chunk[i] = larger + logf(expf(chunk[i] - larger) + expf(before[i] - larger));
      }
    }
    store<true>(mixed, column, stride, chunk);
  });
}
