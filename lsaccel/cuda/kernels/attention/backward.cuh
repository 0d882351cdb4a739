// The gradient of attention/forward.cuh, in one launch and without atomics.
//
//   dS = P * (dropout(dO V^T) - delta),  delta = rowsum(dO * out),  P recomputed from log_sum_exp
//   dQ = scale dS K,  dK = scale dS^T Q,  dV = dropout(P)^T dO
//
// A block works on one tile of the queries and the same tile of the keys, for one head; see attention/tiles.cuh.
// It sums dQ for the former, then dK and dV for the latter. For self-attention over short sentences, one
// copy into shared memory serves both. It can also write the tile's column sums, for the gradient of Q's bias,
// and its sums of dS by bucket, for that of the position bias.
#pragma once

#include <attention/parameters.cuh>
#include <attention/tiles.cuh>

// The rows of Q and dO that are in shared memory.
struct QueryWindow {
  Columns<const T> q, d_out, out;
  const float* log_sum_exp;
  QueryFacts* facts;
  T *queries, *d_results;
  Range rows;

  // Waits for this thread's copies, earlier ones too. Plain loads would be moved below that wait, unlike `__ldcg`.
  template <class Work>
  DEVICE void fill(Range wanted, const PairDropout& dropout, float keep_rate, Work while_waiting) {
    constexpr int PASSES = (WINDOW + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    rows = wanted;
    start_copy<WINDOW>(d_results, d_out, rows);
    Packed<T> results[PASSES] = {};
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const T* chunk = out.at(rows.begin + copied_row(pass), copied_column());
      if (copies(pass, rows)) results[pass].words[0] = __ldcg(reinterpret_cast<const uint4*>(chunk));
    }
    // The lanes that copy a row share its dot product, and take turns to keep the facts.
    const int own_row = copied_row(threadIdx.x % ROW_LANES);
    const float normalizer = log_sum_exp[min(rows.begin + own_row, rows.end - 1)];
    start_copy<WINDOW>(queries, q, rows);
    const u32 word = dropout.query_word(rows.begin + own_row);
    while_waiting();
    if (own_row < rows.size()) facts[own_row] = {normalizer * LOG2_E, 0.f, word};
    wait_for_copies();
    float products[ROW_LANES] = {};
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const T* row = d_results + copied_row(pass) * PITCH;
      const Chunk d_result = load<true>(row, copied_column(), copies(pass, rows) ? HEAD_SIZE : 0).widen();
      const Chunk result = results[pass].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) products[pass] += d_result[i] * result[i];
    }
    const float delta = sum_in_turns(products);
    if (own_row < rows.size()) facts[own_row].delta = delta * keep_rate;
  }
};

// The rows of K and V that are in shared memory.
struct KeyWindow {
  Columns<const T> k, v;
  u32* words;
  T *keys, *values;
  Range rows;

  template <int MOST_ROWS>
  DEVICE void start_filling(Range wanted) {
    rows = wanted;
    start_copy<MOST_ROWS>(keys, k, rows);
    start_copy<MOST_ROWS>(values, v, rows);
  }

  DEVICE void draw_words(const PairDropout& dropout) {
    if (threadIdx.x < rows.size()) words[threadIdx.x] = dropout.key_word(rows.begin + threadIdx.x);
  }
};

// Where the facts of a lane's row are. Rows past the tile's end attend to nothing, so any will do.
DEVICE int own_offset(Range tile, int row) { return min(strip_start() + row_in_strip(row), tile.size() - 1); }

DEVICE void add_query_gradient(Result& d_query, Range tile, const TileSpans& spans, const QueryWindow& own,
                               const KeyWindow& other, const PairDropout& dropout, const PositionBias& bias,
                               const BiasGradient<TILE_WARPS>& d_bias) {
  const int first = tile.begin - own.rows.begin;
  const Strip queries(own.queries + first * PITCH, tile.size()), d_results(own.d_results + first * PITCH, tile.size());
  const QueryFacts facts[2] = {own.facts[first + own_offset(tile, 0)], own.facts[first + own_offset(tile, 1)]};
  spans.for_each_piece(other.rows, [&](const Piece& piece) {
    Scores scores = queries.dot(other.keys, piece), d_scores = d_results.dot(other.values, piece);
    const int distance = other.rows.begin + piece.start - tile.begin - strip_start();
    bias.add_to<false>(scores, distance);
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = other.words[piece.start + column_in_piece(i)];
      UNROLL for (int row = 0; row < 2; ++row) {
        const float d_weight = dropout.keeps(facts[row].word, word) ? d_scores.at(row, i) : 0.f;
        const float d_score = weight_of(scores.at(row, i), facts[row]) * (d_weight - facts[row].delta);
        d_scores.at(row, i) = piece.attends(row, i) ? d_score : 0.f;
      }
    }
    d_bias.add(d_scores, distance);
    add_weighted(d_query, d_scores, other.keys, piece);
  });
}

DEVICE void add_key_gradients(Result& d_key, Result& d_value, Range tile, const TileSpans& spans, const KeyWindow& own,
                              const QueryWindow& other, const PairDropout& dropout, const PositionBias& bias) {
  const int first = tile.begin - own.rows.begin;
  const Strip keys(own.keys + first * PITCH, tile.size()), values(own.values + first * PITCH, tile.size());
  const u32 words[2] = {own.words[first + own_offset(tile, 0)], own.words[first + own_offset(tile, 1)]};
  spans.for_each_piece(other.rows, [&](const Piece& piece) {
    Scores scores = keys.dot(other.queries, piece), d_scores = values.dot(other.d_results, piece);
    bias.add_to<true>(scores, tile.begin + strip_start() - other.rows.begin - piece.start);
    UNROLL for (int i = 0; i < 4; ++i) {
      const QueryFacts facts = other.facts[piece.start + column_in_piece(i)];
      UNROLL for (int row = 0; row < 2; ++row) {
        const bool attends = piece.attends(row, i), kept = dropout.keeps(facts.word, words[row]);
        const float weight = weight_of(scores.at(row, i), facts);
        const float d_score = weight * ((kept ? d_scores.at(row, i) : 0.f) - facts.delta);
        d_scores.at(row, i) = attends ? d_score : 0.f;
        scores.at(row, i) = attends && kept ? weight : 0.f;
      }
    }
    add_weighted(d_value, scores, other.d_results, piece);
    add_weighted(d_key, d_scores, other.queries, piece);
  });
}

// A block spends only part of its life loading, which alone would leave memory idle. So the heads of a
// tile share the work of fetching a later tile into the L2 cache, in whole rows, with a warp for each matrix.
DEVICE void prefetch_ahead(Columns<const T> matrix, u32 columns, int rows, int warp) {
  constexpr int TILES_AHEAD = 12;
  const int offset = blockIdx.x + lane_index() * gridDim.x, row = (blockIdx.y + TILES_AHEAD) * TILE + offset;
  if (threadIdx.x / WARP == warp && offset < TILE && row < rows) prefetch(matrix.at(row, 0), columns * sizeof(T));
}

// Adds up the warps' column sums of dQ, dK and dV, and writes the first `parts` of the three.
DEVICE void store_column_sums(const float (&sums)[3][4], int parts, float* target, int width) {
  float* scratch = reinterpret_cast<float*>(dynamic_shared());
  __syncthreads();
  UNROLL for (int part = 0; part < 3; ++part) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int column = 2 * lane_index() + i / 2 * 64 + i % 2;
      if (column < HEAD_SIZE) scratch[(threadIdx.x / WARP * 3 + part) * HEAD_SIZE + column] = sums[part][i];
    }
  }
  __syncthreads();
  _Pragma("unroll 1") for (int i = threadIdx.x; i < parts * HEAD_SIZE; i += THREADS) {
    float sum = 0.f;
    UNROLL for (int warp = 0; warp < TILE_WARPS; ++warp) sum += scratch[warp * 3 * HEAD_SIZE + i];
    target[i / HEAD_SIZE * width + i % HEAD_SIZE] = sum;
  }
}

template <class Cast>
DEVICE void backward_tile(u32 head, u32 index, BACKWARD_PARAMETERS, Cast&& cast) {
  const u32 column = head * HEAD_SIZE, width = heads * HEAD_SIZE;
  const Gradients gradients(d_q, d_kv, width, kv_start, kv_stride, packed, cast);
  const PairDropout dropout(seed, site, rate, head);
  const Range query_tile = tile_rows(index, queries), key_tile = tile_rows(index, keys);
  const TileSpans of_queries(key_spans, query_tile), of_keys(query_spans, key_tile);
  const Range all_queries = query_tile.joined(of_keys.reach), all_keys = key_tile.joined(of_queries.reach);
  const bool one_copy = !of_queries.reach.empty() && !of_keys.reach.empty() &&
                        all_queries.size() <= WINDOW && all_keys.size() <= WINDOW;

  // A piece may read facts and words past a window's end, to no effect; so those come first.
  QueryWindow query_window = {{q + column, u32(q_stride)}, {d_out + column, width}, {out + column, width},
                              log_sum_exp + head * queries};
  KeyWindow key_window = {{kv + kv_start + column, u32(kv_stride)}, {kv + kv_start + width + column, u32(kv_stride)}};
  query_window.facts = reinterpret_cast<QueryFacts*>(dynamic_shared());
  key_window.words = reinterpret_cast<u32*>(query_window.facts + WINDOW);
  query_window.queries = reinterpret_cast<T*>(key_window.words + WINDOW);
  query_window.d_results = query_window.queries + WINDOW * PITCH;
  key_window.keys = query_window.d_results + WINDOW * PITCH;
  key_window.values = key_window.keys + WINDOW * PITCH;

  float sums[3][4] = {};
  const auto finish = [&](Result& result, float scale, Range tile, int part) {
    const Rounded rounded(result, scale, scale);
    gradients.store(part, head, rounded, tile, strip_start());
    if (d_q_sums && (!part || packed)) rounded.add_column_sums(sums[part]);
  };
  const float gradient_scale = dropout.scale * score_scale();
  const PositionBias bias(bias_table, heads, head);
  const BiasGradient<TILE_WARPS> d_bias;

  if (!query_tile.empty()) {
    Result d_query;
    const Range reach = of_queries.reach;
    if (!reach.empty()) {
      key_window.start_filling<WINDOW>(one_copy ? all_keys : reach.part(reach.begin, WINDOW));
      key_window.draw_words(dropout);
      query_window.fill(one_copy ? all_queries : query_tile, dropout, 1.f - rate, [&] {
        prefetch_ahead({q, u32(q_stride)}, width, queries, 0);
        prefetch_ahead({d_out, width}, width, queries, 1);
        prefetch_ahead({out, width}, width, queries, 2);
        prefetch_ahead({kv + kv_start, u32(kv_stride)}, 2 * width, keys, 3);
      });
      while (true) {
        __syncthreads();
        add_query_gradient(d_query, query_tile, of_queries, query_window, key_window, dropout, bias, d_bias);
        if (key_window.rows.end >= reach.end) break;
        __syncthreads();
        key_window.start_filling<WINDOW>(reach.part(key_window.rows.end, WINDOW));
        key_window.draw_words(dropout);
        wait_for_copies();
      }
    }
    finish(d_query, gradient_scale, query_tile, 0);
  }

  if (!key_tile.empty()) {
    Result d_key, d_value;
    const Range reach = of_keys.reach;
    if (!reach.empty() && !one_copy) {
      __syncthreads();
      key_window.start_filling<TILE>(key_tile);
      key_window.draw_words(dropout);
    }
    for (int start = reach.begin; start < reach.end; start += WINDOW) {
      if (!one_copy) {
        if (start > reach.begin) __syncthreads();
        query_window.fill(reach.part(start, WINDOW), dropout, 1.f - rate, [] {});
        __syncthreads();
      }
      add_key_gradients(d_key, d_value, key_tile, of_keys, key_window, query_window, dropout, bias);
    }
    finish(d_key, gradient_scale, key_tile, 1);
    finish(d_value, dropout.scale, key_tile, 2);
  }

  if (BIASED && bias_sums) {
    __syncthreads();
    d_bias.store(bias_sums + index * heads * BUCKETS, heads, head, dropout.scale);
  }
  if (d_q_sums && !query_tile.empty()) {
    store_column_sums(sums, packed ? 3 : 1, d_q_sums + i64(index) * gradients.d_q_stride() + column, width);
  }
}
