// The result of attention/backward.cuh, for long sequences; see attention/sweep.cuh.
//
// attention/query_facts.cu runs first. Then a block owns either a tile of keys and sums dK and dV, or a tile of
// queries and sums dQ, for one head. Both kinds compute the weights, which is the price of having no atomics.
#pragma once

#include <attention/parameters.cuh>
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

template <int STRIPS, class Store>
DEVICE void sum_query_gradient(const OwnRows<STRIPS>& own, const QuerySource& queries, const KeySource& keys,
                               const PositionBias& bias, const BiasGradient<TILE_WARPS>& d_bias, Store store) {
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
  store(0, d_queries, keys.dropout.scale * score_scale(), own);
}

template <int STRIPS, class Store>
DEVICE void sum_key_gradients(const OwnRows<STRIPS>& own, const QuerySource& queries, const KeySource& keys,
                              const PositionBias& bias, Store store) {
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
  store(1, d_keys, keys.dropout.scale * score_scale(), own);
  store(2, d_values, keys.dropout.scale, own);
}

// `facts` stands in for `out` and `log_sum_exp`.
template <class Cast>
DEVICE void backward_tile(u32 head, u32 index, BACKWARD_PARAMETERS, const QueryFacts* __restrict__ facts, Cast&& cast) {
  const u32 column = head * HEAD_SIZE, width = heads * HEAD_SIZE;
  const T* k = kv + kv_start + column;
  const KeySource key_source = {{k, u32(kv_stride)}, {k + width, u32(kv_stride)}, PairDropout(seed, site, rate, head)};
  const QuerySource query_source = {{q + column, u32(q_stride)}, {d_out + column, width}, {facts + head, u32(heads)}};
  const PositionBias bias(bias_table, heads, head);
  const Gradients gradients(d_q, d_kv, width, kv_start, kv_stride, packed, cast);
  const auto store = [&](int part, auto& results, float scale, const auto& own) {
    UNROLL for (int i = 0; i < sizeof(results) / sizeof(Result); ++i) {
      gradients.store_with_sums(part, head, {results[i], scale, scale}, own.tile, own.strip_start(i), d_q_sums);
    }
  };
  if (const u32 key_tiles = OwnRows<KEY_STRIPS>::tiles_for(keys); index < key_tiles) {
    sum_key_gradients(OwnRows<KEY_STRIPS>(query_spans, index, keys), query_source, key_source, bias, store);
  } else {
    // Under a causal mask late queries take longest, so they go first.
    const int tile = key_tiles + OwnRows<QUERY_STRIPS>::tiles_for(queries) - 1 - index;
    const OwnRows<QUERY_STRIPS> own(key_spans, tile, queries);
    const BiasGradient<TILE_WARPS> d_bias;
    sum_query_gradient(own, query_source, key_source, bias, d_bias, store);
    if (BIASED && bias_sums) {
      __syncthreads();
      d_bias.store(bias_sums + tile * heads * BUCKETS, heads, head, key_source.dropout.scale);
    }
  }
}
