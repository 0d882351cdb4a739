// The result of attention/backward.cuh, for long sequences; see attention/sweep.cuh.
//
// attention/query_facts.cu runs first. Then a block owns either a tile of keys and sums dK and dV, or a tile of
// queries and sums dQ, for head blockIdx.x. Both kinds compute the weights, which is the price of having no atomics.
#include <attention/sweep.cuh>

struct QuerySource {
  Columns<const T> q, d_out;
  Columns<const QueryFacts> facts;

  DEVICE void operator()(Window& window, Range rows) const {
    start_copy<WINDOW>(window.first, q, rows);
    start_copy<WINDOW>(window.second, d_out, rows);
    copy_async(window.facts + threadIdx.x, facts.at(rows.begin + threadIdx.x, 0), threadIdx.x < rows.size());
  }
};

template <int STRIPS>
DEVICE void store_results(Result (&results)[STRIPS], float scale, Columns<T> target, const OwnRows<STRIPS>& own) {
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    Rounded(results[strip], scale, scale).store(target, own.tile, own.strip_start(strip));
  }
}

template <int STRIPS>
DEVICE void sum_query_gradient(const OwnRows<STRIPS>& own, const QuerySource& queries, const KeySource& keys,
                               const PositionBias& bias, const BiasGradient<TILE_WARPS>& d_bias, Columns<T> d_q) {
  const Operand<STRIPS> own_queries(queries.q, own), d_results(queries.d_out, own);
  QueryFacts facts[STRIPS][2];
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) facts[i / 2][i % 2] = *queries.facts.at(own.row_at(i / 2, i % 2), 0);
  Result d_queries[STRIPS];
  own.template sweep<QUERY_PIECES>(keys, [&](const Window& window, auto step) {
    Scores scores[STRIPS][decltype(step)::PIECES], d_scores[STRIPS][decltype(step)::PIECES];
    own_queries.dot(scores, window.first, step);
    d_results.dot(d_scores, window.second, step);
    for_each_tile(scores, own, step, [&](Scores& tile, int distance) { bias.add_to<false>(tile, distance); });
    for_each_score(scores, [&](int strip, int row, int piece, int column) {
      const QueryFacts& query = facts[strip][row];
      const bool kept = !DROPS || keys.dropout.keeps(query.word, window.key_words[row_in_window(step, piece, column)]);
      float& d_score = d_scores[strip][piece].at(row, column);
      d_score = weight_of(scores[strip][piece].at(row, column), query) * ((kept ? d_score : 0.f) - query.delta);
      if (!step.attends(strip, row, column)) d_score = 0.f;
    });
    for_each_tile(d_scores, own, step, [&](Scores& tile, int distance) { d_bias.add(tile, distance); });
    add_weighted(d_queries, d_scores, window.first, step);
  });
  store_results(d_queries, keys.dropout.scale * score_scale(), d_q, own);
}

template <int STRIPS>
DEVICE void sum_key_gradients(const OwnRows<STRIPS>& own, const QuerySource& queries, const KeySource& keys,
                              const PositionBias& bias, Columns<T> d_k, Columns<T> d_v) {
  const Operand<STRIPS> own_keys(keys.k, own), own_values(keys.v, own);
  u32 words[STRIPS][2];
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) words[i / 2][i % 2] = keys.dropout.key_word(own.row_at(i / 2, i % 2));
  Result d_keys[STRIPS], d_values[STRIPS];
  own.template sweep<KEY_PIECES>(queries, [&](const Window& window, auto step) {
    Scores scores[STRIPS][decltype(step)::PIECES], d_scores[STRIPS][decltype(step)::PIECES];
    own_keys.dot(scores, window.first, step);
    own_values.dot(d_scores, window.second, step);
    for_each_tile(scores, own, step, [&](Scores& tile, int distance) { bias.add_to<true>(tile, -distance); });
    for_each_score(scores, [&](int strip, int row, int piece, int column) {
      const QueryFacts query = window.facts[row_in_window(step, piece, column)];
      const bool attends = step.attends(strip, row, column);
      const bool kept = !DROPS || keys.dropout.keeps(query.word, words[strip][row]);
      float &score = scores[strip][piece].at(row, column), &d_score = d_scores[strip][piece].at(row, column);
      const float weight = weight_of(score, query);
      d_score = attends ? weight * ((kept ? d_score : 0.f) - query.delta) : 0.f;
      score = attends && kept ? weight : 0.f;
    });
    add_weighted(d_values, scores, window.second, step);
    add_weighted(d_keys, d_scores, window.first, step);
  });
  store_results(d_keys, keys.dropout.scale * score_scale(), d_k, own);
  store_results(d_values, keys.dropout.scale, d_v, own);
}

// It takes attention_backward's arguments, of which `facts` replaces those without names.
KERNEL(THREADS, MIN_BLOCKS)
long_attention_backward(const T* __restrict__ d_out, const T* __restrict__ q, const T* __restrict__ kv, const T*,
                        const float*, const int2* __restrict__ key_spans, const int2* __restrict__ query_spans,
                        T* d_q, T* d_kv, float*, i64 kv_start, i64 heads, const u64* seed, i64 site, float rate,
                        i64 queries, i64 keys, i64 q_stride, i64 kv_stride, i64 packed, const T* bias_table,
                        float* bias_sums, const QueryFacts* __restrict__ facts) {
  const u32 head = blockIdx.x, column = head * HEAD_SIZE, width = heads * HEAD_SIZE;
  const T* k = kv + kv_start + column;
  const KeySource key_source = {{k, u32(kv_stride)}, {k + width, u32(kv_stride)}, PairDropout(seed, site, rate, head)};
  const QuerySource query_source = {{q + column, u32(q_stride)}, {d_out + column, width}, {facts + head, u32(heads)}};
  const PositionBias bias(bias_table, heads, head);
  constexpr int KEY_TILE = OwnRows<KEY_STRIPS>::TILE;
  if (i64(blockIdx.y) * KEY_TILE < keys) {
    T* d_k = (packed ? d_q : d_kv) + kv_start + column;
    const OwnRows<KEY_STRIPS> own(query_spans, blockIdx.y, keys);
    sum_key_gradients(own, query_source, key_source, bias, {d_k, u32(kv_stride)}, {d_k + width, u32(kv_stride)});
  } else {
    // Under a causal mask late queries take longest, so they go first.
    const int tile = gridDim.y - 1 - blockIdx.y;
    const OwnRows<QUERY_STRIPS> own(key_spans, tile, queries);
    const BiasGradient<TILE_WARPS> d_bias;
    sum_query_gradient(own, query_source, key_source, bias, d_bias, {d_q + column, packed ? u32(q_stride) : width});
    if (BIASED && bias_sums) {
      __syncthreads();
      d_bias.store(bias_sums + tile * heads * BUCKETS, heads, head, key_source.dropout.scale);
    }
  }
}
