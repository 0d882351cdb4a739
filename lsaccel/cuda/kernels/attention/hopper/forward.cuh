// The result of attention/forward.cuh, for long sequences on Hopper; see attention/hopper/pipeline.cuh.
//
// A row's weights are relative to a peak, which is raised only when they would no longer fit 16 bits. Their sum, which
// the softmax needs anyway, shows when that is. So most windows neither search for a maximum nor rescale anything.
#pragma once

#include <attention/hopper/pipeline.cuh>
#include <attention/parameters.cuh>

constexpr float MOST_WEIGHT = 32768.f;

struct ForwardPass {
  const OwnStrip& own;
  const PairDropout& dropout;
  const PositionBias& bias;
  int first_row;
  OwnOperand queries;
  u32 words[2];
  WindowScores scores;
  WeightedSum sum;
  float peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
  bool has_peaks = false;

  DEVICE void start_scores(const Window& window) { queries.start_dot(scores, window.first); }
  DEVICE void start_sums(const Window& window) { sum.start_adding(window.second); }

  DEVICE void prepare(const Window& window, int begin) {
    scores.pin_all();
    scores.for_each_piece([&](auto& piece, int column) { bias.add_to<false>(piece, begin + column - first_row); });
    own.mask(scores, begin);
  }

  DEVICE void set_weights(const Window& window) {
    float added[2];
    if (has_peaks) weigh(window, added);
    if (!has_peaks || ballot(fmaxf(added[0], added[1]) > MOST_WEIGHT)) raise_peaks(), weigh(window, added);
    totals[0] += added[0], totals[1] += added[1];
  }

  // Leaves the scores as they are. `added` gets the sums of a lane's weights, before dropout.
  DEVICE void weigh(const Window& window, float (&added)[2]) {
    sum.set_weights([&](int row, int column, int index) {
      const float weight = fast_exp2(scores.at(row, index) * (score_scale() * LOG2_E) - peaks[row]);
      added[row] = index ? added[row] + weight : weight;
      return !DROPS || dropout.keeps(words[row], window.key_words[column]) ? weight : 0.f;
    });
  }

  DEVICE void raise_peaks() {
    float largest[2] = {minus_infinity(), minus_infinity()}, decays[2];
    WindowScores::for_each([&](int row, int, int index) { largest[row] = fmaxf(largest[row], scores.at(row, index)); });
    UNROLL for (int row = 0; row < 2; ++row) {
      const float peak = fmaxf(peaks[row], warp_reduce<4>(largest[row], Max()) * (score_scale() * LOG2_E));
      totals[row] *= decays[row] = fast_exp2(peaks[row] - peak);
      peaks[row] = peak;
      // This changes nothing, but keeps the compiler from saving each window's mask in case it is weighed again.
      if (DROPS) words[row] = shuffle(words[row], lane_index());
    }
    sum.pin_all();
    UNROLL for (int i = 0; i < 8 * STEPS && has_peaks; ++i) sum.result.at(i % 2, i / 2) *= decays[i % 2];
    sum.pin_all();
    has_peaks = true;
  }
};

template <class Cast>
DEVICE void forward_tiles(FORWARD_PARAMETERS, int* handed_out, Cast&& cast) {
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
    const Rounded rounded(pass.sum.result, scales[0], scales[1]);
    rounded.store({out + head * HEAD_SIZE, width}, tile.rows, own.start);
    cast.store(0, head, rounded, tile.rows.begin + own.start);
  };

  TileQueue& queue = ring.shared.queue;
  split_roles([&] { queue.for_each<true>(handed_out, tiles, heads, copy); },
              [&] { queue.for_each<false>(handed_out, tiles, heads, compute); });
}
