// The result of attention/backward.cuh, for long sequences on Hopper; see attention/hopper/pipeline.cuh.
//
// attention/query_facts.cu runs first. Then a tile is either of keys, for which it sums dK and dV, or of queries,
// for which it sums dQ. Both kinds compute the weights, which is the price of having no atomics.
#pragma once

#include <attention/hopper/pipeline.cuh>
#include <attention/parameters.cuh>

struct QueryPass {
  const OwnStrip& own;
  const PairDropout& dropout;
  const PositionBias& bias;
  const BiasGradient<TILE_WARPS>& d_bias;
  int first_row;
  OwnOperand queries, d_results;
  QueryFacts facts[2];
  WindowScores scores, d_scores;
  WeightedSum d_queries;

  DEVICE void start_scores(const Window& window) {
    queries.start_dot(scores, window.first);
    d_results.start_dot(d_scores, window.second);
  }

  DEVICE void prepare(const Window& window, int begin) {
    scores.pin_all(), d_scores.pin_all();
    scores.for_each_piece([&](auto& piece, int column) { bias.add_to<false>(piece, begin + column - first_row); });
    own.mask(scores, begin);
    WindowScores::for_each([&](int row, int column, int index) {
      const bool kept = !DROPS || dropout.keeps(facts[row].word, window.key_words[column]);
      float& d_score = d_scores.at(row, index);
      d_score = weight_of(scores.at(row, index), facts[row]) * ((kept ? d_score : 0.f) - facts[row].delta);
    });
    if (BIASED) add_bias_gradient(begin - first_row);
    d_scores.pin_all();
  }

  // One branch serves the whole window, so that the shuffles of its pieces overlap.
  DEVICE void add_bias_gradient(int distance) {
    if (share_a_bucket(distance, distance + WINDOW - STRIP)) {
      float sums[2] = {};
      WindowScores::for_each([&](int row, int, int index) { sums[row] += d_scores.at(row, index); });
      d_bias.add_sum(sums[0] + sums[1], distance);
    } else {
      float sums[WINDOW / STRIP];
      d_scores.for_each_piece([&](auto& piece, int column) { sums[column / STRIP] = diagonal_sum(piece); });
      UNROLL for (int i = 0; i < WINDOW / STRIP; ++i) d_bias.add_sum(sums[i], distance + i * STRIP);
    }
  }

  DEVICE void set_weights(const Window&) { d_queries.set_weights(d_scores); }
  DEVICE void start_sums(const Window& window) { d_queries.start_adding(window.first); }
};

struct KeyPass {
  const OwnStrip& own;
  const PairDropout& dropout;
  const PositionBias& bias;
  int first_row;
  OwnOperand keys, values;
  u32 words[2];
  WindowScores scores, d_scores;
  WeightedSum d_keys, d_values;

  DEVICE void start_scores(const Window& window) {
    keys.start_dot(scores, window.first);
    values.start_dot(d_scores, window.second);
  }

  DEVICE void prepare(const Window& window, int begin) {
    scores.pin_all(), d_scores.pin_all();
    scores.for_each_piece([&](auto& piece, int column) { bias.add_to<true>(piece, first_row - begin - column); });
    own.mask(scores, begin);
    WindowScores::for_each([&](int row, int column, int index) {
      const QueryFacts query = window.facts[column];
      const bool kept = !DROPS || dropout.keeps(query.word, words[row]);
      float &score = scores.at(row, index), &d_score = d_scores.at(row, index);
      const float weight = weight_of(score, query);
      d_score = weight * ((kept ? d_score : 0.f) - query.delta);
      score = kept ? weight : 0.f;
    });
    scores.pin_all(), d_scores.pin_all();
  }

  DEVICE void set_weights(const Window&) { d_values.set_weights(scores), d_keys.set_weights(d_scores); }

  DEVICE void start_sums(const Window& window) {
    d_values.start_adding(window.second);
    d_keys.start_adding(window.first);
  }
};

// `facts` stands in for `out` and `log_sum_exp`.
template <class Cast>
DEVICE void backward_tiles(BACKWARD_PARAMETERS, const QueryFacts* __restrict__ facts, int* handed_out, Cast&& cast) {
  const u32 width = heads * HEAD_SIZE;
  const int key_tiles = (u32(keys) + TILE - 1) / TILE, tiles = key_tiles + (u32(queries) + TILE - 1) / TILE;
  const PositionBias bias(bias_table, heads, blockIdx.x % HEADS_AT_ONCE);
  const Gradients gradients(d_q, d_kv, width, kv_start, kv_stride, packed, cast);
  Ring ring;
  const auto q_of = [&](u32 head) { return Columns<const T>(q + head * HEAD_SIZE, q_stride); };
  const auto d_out_of = [&](u32 head) { return Columns<const T>(d_out + head * HEAD_SIZE, width); };
  const auto k_of = [&](u32 head) { return Columns<const T>(kv + kv_start + head * HEAD_SIZE, kv_stride); };
  const auto v_of = [&](u32 head) { return Columns<const T>(kv + kv_start + width + head * HEAD_SIZE, kv_stride); };
  const auto facts_of = [&](u32 head) { return Columns<const QueryFacts>(facts + head, heads); };
  const auto key_tile = [&](int index) { return OwnTile(query_spans, index, keys); };
  // Under a causal mask late queries take longest, so they go first.
  const auto query_tile = [&](int index) { return OwnTile(key_spans, tiles - 1 - index, queries); };

  const auto copy = [&](int index, u32 head) {
    if (index >= key_tiles) {
      return ring.fill_with_keys(query_tile(index), k_of(head), v_of(head), {seed, site, rate, head});
    }
    ring.fill(key_tile(index), q_of(head), d_out_of(head), [&](Window& window, int offset, int row, bool covered) {
      copy_or_clear_async(window.facts + offset, facts_of(head).at(row, 0), covered);
    });
  };

  const auto compute = [&](int index, u32 head, const BiasGradient<TILE_WARPS>& d_bias) {
    const PairDropout dropout(DROPS ? seed : nullptr, site, rate, head);
    const auto store = [&](int part, WeightedSum& sum, float scale, const OwnTile& tile, const OwnStrip& own) {
      sum.pin_all();
      gradients.store_with_sums(part, head, {sum.result, scale, scale}, tile.rows, own.start, d_q_sums);
    };
    if (index < key_tiles) {
      const OwnTile tile = key_tile(index);
      const OwnStrip own(tile);
      KeyPass pass = {own, dropout, bias, tile.rows.begin + own.start, {k_of(head), own}, {v_of(head), own},
                      {dropout.key_word(own.rows[0]), dropout.key_word(own.rows[1])}};
      ring.sweep(tile, own, pass);
      store(1, pass.d_keys, dropout.scale * score_scale(), tile, own);
      store(2, pass.d_values, dropout.scale, tile, own);
    } else {
      const OwnTile tile = query_tile(index);
      const OwnStrip own(tile);
      const auto facts_at = [&](int row) {
        const QueryFacts stored = *facts_of(head).at(own.rows[row], 0);
        return own.spans[row].empty() ? QueryFacts{} : stored;
      };
      QueryPass pass = {own, dropout, bias, d_bias, tile.rows.begin + own.start, {q_of(head), own},
                        {d_out_of(head), own}, {facts_at(0), facts_at(1)}};
      ring.sweep(tile, own, pass);
      store(0, pass.d_queries, dropout.scale * score_scale(), tile, own);
    }
  };

  TileQueue& queue = ring.shared.queue;
  split_roles([&] { queue.for_each<true>(handed_out, tiles, heads, copy); }, [&] {
    const BiasGradient<TILE_WARPS> d_bias;
    queue.for_each<false>(handed_out, tiles, heads, [&](int index, u32 head) { compute(index, head, d_bias); });
    if (!BIASED || !bias_sums) return;
    ring.finish();
    float* partials = bias_sums + blockIdx.x / HEADS_AT_ONCE * HEADS_AT_ONCE * BUCKETS;
    d_bias.store(partials, heads, blockIdx.x % HEADS_AT_ONCE, PairDropout(seed, site, rate, 0).scale);
  });
}
