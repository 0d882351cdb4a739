// The result of attention/forward.cuh, for long sequences; see attention/sweep.cuh.
//
// A block owns one tile of queries of one head. A row's weights are relative to a peak that is raised only when a
// score passes it by HEADROOM, so most steps rescale nothing.
#pragma once

#include <attention/parameters.cuh>
#include <attention/sweep.cuh>

constexpr float HEADROOM = 8.f;  // in base 2. Weights of up to 256 fit 16 bits

constexpr int STRIPS = QUERY_STRIPS;

template <class Cast>
DEVICE void forward_tile(u32 head, u32 index, FORWARD_PARAMETERS, Cast&& cast) {
  const u32 first_column = head * HEAD_SIZE, width = heads * HEAD_SIZE;
  const PairDropout dropout(seed, site, rate, head);
  const T* k = kv + kv_start + first_column;
  const KeySource source = {{k, u32(kv_stride)}, {k + width, u32(kv_stride)}, dropout};
  const OwnRows<STRIPS> own(key_spans, index, queries);
  const Operand<STRIPS> own_queries({q + first_column, u32(q_stride)}, own);
  const PositionBias bias(bias_table, heads, head);
  const float to_base_2 = score_scale() * LOG2_E;

  Result results[STRIPS];
  float peaks[STRIPS][2], totals[STRIPS][2] = {};
  u32 words[STRIPS][2];
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
    peaks[i / 2][i % 2] = LOWEST;
    words[i / 2][i % 2] = dropout.query_word(own.row_at(i / 2, i % 2));
  }

  own.sweep<QUERY_PIECES>(source, [&](const Window& window, auto step) {
    Scores scores[STRIPS][decltype(step)::PIECES];
    own_queries.dot(scores, window.first, step);
    for_each_tile(scores, own, step, [&](Scores& tile, int distance) { bias.add_to<false>(tile, distance); });
    float largest[STRIPS][2] = {};
    for_each_score(scores, [&](int strip, int row, int piece, int column) {
      float& score = scores[strip][piece].at(row, column);
      if (!step.attends(strip, row, column)) score = minus_infinity();
      largest[strip][row] = piece || column ? fmaxf(largest[strip][row], score) : score;
    });
    bool passed = false;
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
      passed |= largest[i / 2][i % 2] * to_base_2 - HEADROOM > peaks[i / 2][i % 2];
    }
    if (ballot(passed)) {
      UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
        const int strip = i / 2, row = i % 2;
        const float peak = fmaxf(peaks[strip][row], warp_reduce<4>(largest[strip][row], Max()) * to_base_2);
        const float decay = fast_exp2(peaks[strip][row] - peak);
        peaks[strip][row] = peak;
        totals[strip][row] *= decay;
        UNROLL for (int column = 0; column < 4 * STEPS; ++column) results[strip].at(row, column) *= decay;
      }
    }
    for_each_score(scores, [&](int strip, int row, int piece, int column) {
      float& score = scores[strip][piece].at(row, column);
      totals[strip][row] += score = fast_exp2(score * to_base_2 - peaks[strip][row]);
      if (DROPS && !dropout.keeps(words[strip][row], window.key_words[row_in_window(step, piece, column)])) score = 0.f;
    });
    add_weighted(results, scores, window.second, step);
  });

  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    float scales[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const int offset = own.offset(strip, row);
      const bool empty = span_of(key_spans, own.tile, offset).empty();
      float* target = offset < own.tile.size() ? log_sum_exp + head * queries + own.tile.begin + offset : nullptr;
      scales[row] = finish_softmax(peaks[strip][row], totals[strip][row], empty, dropout, target);
    }
    const Rounded rounded(results[strip], scales[0], scales[1]);
    rounded.store({out + first_column, width}, own.tile, own.strip_start(strip));
    cast.store(0, head, rounded, own.tile.begin + own.strip_start(strip));
  }
}
