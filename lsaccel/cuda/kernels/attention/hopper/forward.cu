// The result of attention/forward.cu, for long sequences on Hopper; see attention/hopper/pipeline.cuh.
//
// A row's weights are relative to a peak that is raised only when a score passes it by HEADROOM, so most windows
// rescale nothing.
#include <attention/hopper/pipeline.cuh>

struct ForwardPass {
  const OwnStrip& own;
  const PairDropout& dropout;
  const PositionBias& bias;
  int first_row;
  OwnOperand queries;
  u32 words[2];
  WindowScores scores;
  WeightedSum sum;
  float peaks[2] = {LOWEST, LOWEST}, totals[2] = {}, decays[2] = {};
  bool raised = false;

  DEVICE void start_scores(const Window& window) { queries.start_dot(scores, window.first); }
  DEVICE void start_sums(const Window& window) { sum.start_adding(window.second); }

  DEVICE void weigh(const Window& window, int begin) {
    const float to_base_2 = score_scale() * LOG2_E;
    scores.pin_all();
    scores.for_each_piece([&](auto& piece, int column) { bias.add_to<false>(piece, begin + column - first_row); });
    own.mask(scores, begin);
    // Four chains of comparisons run side by side.
    float largest[2][2];
    WindowScores::for_each([&](int row, int, int index) {
      float& chain = largest[row][index % 2];
      chain = index < 2 ? scores.at(row, index) : fmaxf(chain, scores.at(row, index));
    });
    const auto highest = [&](int row) { return fmaxf(largest[row][0], largest[row][1]) * to_base_2; };
    raised = ballot((highest(0) - HEADROOM > peaks[0]) | (highest(1) - HEADROOM > peaks[1]));
    if (raised) {
      UNROLL for (int row = 0; row < 2; ++row) {
        const float peak = fmaxf(peaks[row], warp_reduce<4>(highest(row), Max()));
        totals[row] *= decays[row] = fast_exp2(peaks[row] - peak);
        peaks[row] = peak;
      }
    }
    WindowScores::for_each([&](int row, int column, int index) {
      float& score = scores.at(row, index);
      totals[row] += score = fast_exp2(score * to_base_2 - peaks[row]);
      if (DROPS && !dropout.keeps(words[row], window.key_words[column])) score = 0.f;
    });
    scores.pin_all();
  }

  DEVICE void set_weights() {
    sum.pin_all();
    if (raised) {
      UNROLL for (int i = 0; i < 8 * STEPS; ++i) sum.result.at(i % 2, i / 2) *= decays[i % 2];
    }
    sum.pin_all();
    sum.set_weights(scores);
  }
};

KERNEL(BLOCK_THREADS, 1)
hopper_attention_forward(const T* __restrict__ q, const T* __restrict__ kv, const int2* __restrict__ key_spans,
                         T* __restrict__ out, float* __restrict__ log_sum_exp, i64 kv_start, i64 heads,
                         const u64* seed, i64 site, float rate, i64 queries, i64 q_stride, i64 kv_stride,
                         const T* bias_table, int* handed_out) {
  const u32 width = heads * HEAD_SIZE, tiles = (u32(queries) + TILE - 1) / TILE;
  const PositionBias bias(bias_table, heads, blockIdx.x % HEADS_AT_ONCE);
  Ring ring;
  // Under a causal mask late tiles take longest, so they go first.
  const auto tile_at = [&](int index) { return OwnTile(key_spans, tiles - 1 - index, queries); };

  const auto copy = [&](int index, u32 head) {
    const T* k = kv + kv_start + head * HEAD_SIZE;
    ring.fill_with_keys(tile_at(index), {k, u32(kv_stride)}, {k + width, u32(kv_stride)}, {seed, site, rate, head});
  };

  const auto compute = [&](int index, u32 head) {
    const PairDropout dropout(DROPS ? seed : nullptr, site, rate, head);
    const OwnTile tile = tile_at(index);
    const OwnStrip own(tile);
    ForwardPass pass = {own, dropout, bias, tile.rows.begin + own.start, {{q + head * HEAD_SIZE, u32(q_stride)}, own},
                        {dropout.query_word(own.rows[0]), dropout.query_word(own.rows[1])}};
    ring.sweep(tile, own, pass);
    pass.sum.pin_all();

    float scales[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const int offset = own.start + row_in_strip(row);
      float* target = offset < tile.rows.size() ? log_sum_exp + head * queries + tile.rows.begin + offset : nullptr;
      scales[row] = finish_softmax(pass.peaks[row], pass.totals[row], own.spans[row].empty(), dropout, target);
    }
    Rounded(pass.sum.result, scales[0], scales[1]).store({out + head * HEAD_SIZE, width}, tile.rows, own.start);
  };

  TileQueue& queue = ring.shared.queue;
  split_roles([&] { queue.for_each<true>(handed_out, tiles, heads, copy); },
              [&] { queue.for_each<false>(handed_out, tiles, heads, compute); });
}
