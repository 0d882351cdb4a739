// The gradient of attention_forward.cu, in one launch and without atomics.
//
//   dS = P * (dropout(dO V^T) - delta),  delta = rowsum(dO * out),  P recomputed from log_sum_exp
//   dQ = dS K / sqrt(HEAD_SIZE),  dK = dS^T Q / sqrt(HEAD_SIZE),  dV = dropout(P)^T dO
//
// The owner of a tile of queries sums dQ, and the owner of a tile of keys sums dK and dV; see
// attention_tiles.cuh. With `roles` 2 they are neighbouring blocks. With 1, a block owns tile blockIdx.y of
// both, and for self-attention over short sentences one copy into shared memory serves the two.
#include <attention_tiles.cuh>

struct alignas(16) QueryFacts {
  float normalizer;  // log_sum_exp in base 2
  float delta;       // without dropout's scale, which is applied to the sums
  u32 word;
};

// The rows of Q and dO that are in shared memory.
struct QueryWindow {
  Columns<const T> q, d_out, out;
  const float* log_sum_exp;
  QueryFacts* facts;
  T *queries, *d_results;
  Range rows;

  // Waits for this thread's copies, earlier ones too.
  DEVICE void fill(Range wanted, const PairDropout& dropout, float keep_rate) {
    rows = wanted;
    start_copy(d_results, d_out, rows);
    start_copy(queries, q, rows);
    for (int first = 0; first < rows.size(); first += THREADS) {
      // The lanes that copy a row share its dot product, and take turns to keep the facts.
      const int first_row = first + threadIdx.x / ROW_LANES, turn = threadIdx.x % ROW_LANES;
      const int own_row = first_row + turn * ROWS_AT_ONCE;
      const auto width_of = [&](int row) { return row < rows.size() ? HEAD_SIZE : 0; };
      Packed<T> results[ROW_LANES];
      UNROLL for (int i = 0; i < ROW_LANES; ++i) {
        const int row = first_row + i * ROWS_AT_ONCE;
        results[i] = load<true>(out.row(rows.begin + row), copied_column(), width_of(row));
      }
      const float normalizer = own_row < rows.size() ? log_sum_exp[rows.begin + own_row] : 0.f;
      const u32 word = dropout.query_word(rows.begin + own_row);
      wait_for_copies();
      float delta = 0.f;
      UNROLL for (int i = 0; i < ROW_LANES; ++i) {
        if (first + i * ROWS_AT_ONCE >= rows.size()) break;
        const int row = first_row + i * ROWS_AT_ONCE;
        const Chunk d_result = load<true>(d_results + row * PITCH, copied_column(), width_of(row)).widen();
        const Chunk result = results[i].widen();
        float sum = 0.f;
        UNROLL for (int j = 0; j < CHUNK; ++j) sum += d_result[j] * result[j];
        sum = warp_reduce<ROW_LANES>(sum, Sum());
        if (i == turn) delta = sum;
      }
      if (own_row < rows.size()) facts[own_row] = {normalizer * LOG2_E, delta * keep_rate, word};
    }
  }
};

// The rows of K and V that are in shared memory.
struct KeyWindow {
  Columns<const T> k, v;
  u32* words;
  T *keys, *values;
  Range rows;

  DEVICE void start_filling(Range wanted, const PairDropout& dropout) {
    rows = wanted;
    start_copy(keys, k, rows);
    start_copy(values, v, rows);
    for (int row = threadIdx.x; row < rows.size(); row += THREADS) words[row] = dropout.key_word(rows.begin + row);
  }
};

DEVICE float weight_of(float score, const QueryFacts& facts) {
  return fast_exp2(score * (score_scale() * LOG2_E) - facts.normalizer);
}

// Where the facts of a lane's row are. Rows past the tile's end attend to nothing, so any will do.
DEVICE int own_offset(Range tile, int row) { return min(strip_start() + row_in_strip(row), tile.size() - 1); }

DEVICE void add_query_gradient(Result& d_query, Range tile, const TileSpans& spans, const QueryWindow& own,
                               const KeyWindow& other, const PairDropout& dropout) {
  const int first = tile.begin - own.rows.begin;
  const Strip queries(own.queries + first * PITCH, tile.size()), d_results(own.d_results + first * PITCH, tile.size());
  const QueryFacts facts[2] = {own.facts[first + own_offset(tile, 0)], own.facts[first + own_offset(tile, 1)]};
  spans.for_each_piece(other.rows, [&](const Piece& piece) {
    Scores scores = queries.dot(other.keys, piece), d_scores = d_results.dot(other.values, piece);
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = other.words[piece.start + column_in_piece(i)];
      UNROLL for (int row = 0; row < 2; ++row) {
        const float d_weight = dropout.keeps(facts[row].word, word) ? d_scores.at(row, i) : 0.f;
        const float d_score = weight_of(scores.at(row, i), facts[row]) * (d_weight - facts[row].delta);
        d_scores.at(row, i) = piece.attends(row, i) ? d_score : 0.f;
      }
    }
    add_weighted(d_query, d_scores, other.keys, piece);
  });
}

DEVICE void add_key_gradients(Result& d_key, Result& d_value, Range tile, const TileSpans& spans, const KeyWindow& own,
                              const QueryWindow& other, const PairDropout& dropout) {
  const int first = tile.begin - own.rows.begin;
  const Strip keys(own.keys + first * PITCH, tile.size()), values(own.values + first * PITCH, tile.size());
  const u32 words[2] = {own.words[first + own_offset(tile, 0)], own.words[first + own_offset(tile, 1)]};
  spans.for_each_piece(other.rows, [&](const Piece& piece) {
    Scores scores = keys.dot(other.queries, piece), d_scores = values.dot(other.d_results, piece);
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

// Adds up the warps' column sums of dQ, dK and dV (parts 0 to 2), and writes the parts in `wanted`.
DEVICE void store_column_sums(const float (&sums)[3][4], Range wanted, float* target, int width) {
  float* scratch = reinterpret_cast<float*>(dynamic_shared());
  __syncthreads();
  UNROLL for (int part = 0; part < 3; ++part) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int column = 2 * lane_index() + i / 2 * 64 + i % 2;
      if (column < HEAD_SIZE) scratch[(threadIdx.x / WARP * 3 + part) * HEAD_SIZE + column] = sums[part][i];
    }
  }
  __syncthreads();
  for (int i = wanted.begin * HEAD_SIZE + threadIdx.x; i < wanted.end * HEAD_SIZE; i += THREADS) {
    float sum = 0.f;
    UNROLL for (int warp = 0; warp < TILE_WARPS; ++warp) sum += scratch[warp * 3 * HEAD_SIZE + i];
    target[i / HEAD_SIZE * width + i % HEAD_SIZE] = sum;
  }
}

KERNEL(THREADS, MIN_BLOCKS)
attention_backward(const T* __restrict__ d_out, const T* __restrict__ q, const T* __restrict__ kv,
                   const T* __restrict__ out, const float* __restrict__ log_sum_exp,
                   const int2* __restrict__ key_spans, const int2* __restrict__ query_spans, T* d_q, T* d_kv,
                   float* d_q_sums, i64 kv_start, i64 heads, const u64* seed, i64 site, float rate, i64 queries,
                   i64 keys, i64 q_stride, i64 kv_stride, i64 packed, i64 window_rows, i64 roles) {
  const bool alone = roles == 1, owns_queries = alone || blockIdx.x % 2, owns_keys = alone || !owns_queries;
  const int head = (blockIdx.z * gridDim.x + blockIdx.x) >> !alone, column = head * HEAD_SIZE, width = heads * HEAD_SIZE;
  const int capacity = window_rows, d_q_stride = packed ? q_stride : width;
  const PairDropout dropout(seed, site, rate, head);
  const Range query_tile = owns_queries ? tile_rows(blockIdx.y, queries) : Range{};
  const Range key_tile = owns_keys ? tile_rows(blockIdx.y, keys) : Range{};
  const TileSpans of_queries(key_spans, query_tile), of_keys(query_spans, key_tile);
  const Range all_queries = query_tile.joined(of_keys.reach), all_keys = key_tile.joined(of_queries.reach);
  const bool one_copy = !of_queries.reach.empty() && !of_keys.reach.empty() && all_queries.size() <= capacity &&
                        all_keys.size() <= capacity;

  // A piece may read facts and words past a window's end, to no effect; so those come first.
  const int query_capacity = owns_keys ? capacity : TILE, key_capacity = owns_queries ? capacity : TILE;
  QueryWindow query_window = {{q + column, int(q_stride)}, {d_out + column, width}, {out + column, width},
                              log_sum_exp + head * queries};
  KeyWindow key_window = {{kv + kv_start + column, int(kv_stride)}, {kv + kv_start + width + column, int(kv_stride)}};
  query_window.facts = reinterpret_cast<QueryFacts*>(dynamic_shared());
  key_window.words = reinterpret_cast<u32*>(query_window.facts + query_capacity);
  query_window.queries = reinterpret_cast<T*>(key_window.words + key_capacity);
  query_window.d_results = query_window.queries + query_capacity * PITCH;
  key_window.keys = query_window.d_results + query_capacity * PITCH;
  key_window.values = key_window.keys + key_capacity * PITCH;

  float sums[3][4] = {};
  const auto finish = [&](Result& result, float scale, Columns<T> target, Range tile, float (&sum)[4], bool summed) {
    const Rounded rounded(result, scale, scale);
    rounded.store(target, tile);
    if (summed) rounded.add_column_sums(sum);
  };
  const float gradient_scale = dropout.scale * score_scale();

  if (!query_tile.empty()) {
    Result d_query;
    const Range reach = of_queries.reach;
    for (int start = reach.begin; start < reach.end; start += capacity) {
      if (start > reach.begin) __syncthreads();
      key_window.start_filling(one_copy ? all_keys : reach.part(start, capacity), dropout);
      if (start == reach.begin) query_window.fill(one_copy ? all_queries : query_tile, dropout, 1.f - rate);
      wait_for_copies();
      __syncthreads();
      add_query_gradient(d_query, query_tile, of_queries, query_window, key_window, dropout);
    }
    finish(d_query, gradient_scale, {d_q + column, d_q_stride}, query_tile, sums[0], d_q_sums);
  }

  if (!key_tile.empty()) {
    Result d_key, d_value;
    const Range reach = of_keys.reach;
    for (int start = reach.begin; start < reach.end; start += capacity) {
      if (!one_copy) {
        __syncthreads();
        if (start == reach.begin) key_window.start_filling(key_tile, dropout);
        query_window.fill(reach.part(start, capacity), dropout, 1.f - rate);
        __syncthreads();
      }
      add_key_gradients(d_key, d_value, key_tile, of_keys, key_window, query_window, dropout);
    }
    T* d_k = (packed ? d_q : d_kv) + kv_start + column;
    finish(d_key, gradient_scale, {d_k, int(kv_stride)}, key_tile, sums[1], d_q_sums && packed);
    finish(d_value, dropout.scale, {d_k + width, int(kv_stride)}, key_tile, sums[2], d_q_sums && packed);
  }

  if (d_q_sums && (packed || !query_tile.empty())) {
    const Range parts = {owns_queries ? 0 : 1, owns_keys && packed ? 3 : 1};
    store_column_sums(sums, parts, d_q_sums + i64(blockIdx.y) * d_q_stride + column, width);
  }
}
