// Attention on tensor cores, for 16-bit elements and heads of 16 to 128 in steps of 16.
//
//   P = softmax(scale Q K^T + bias) over each query's span of keys,  out = dropout(P) V
//
// A block works on one tile of queries of one head; see attention/tiles.cuh. The softmax is accumulated piece by
// piece in base 2, rescaling whenever a row's peak rises.
#pragma once

#include <attention/parameters.cuh>
#include <attention/tiles.cuh>

template <class Cast>
DEVICE void forward_tile(u32 head, u32 index, FORWARD_PARAMETERS, Cast&& cast) {
  const u32 column = head * HEAD_SIZE, width = heads * HEAD_SIZE;
  const PairDropout dropout(seed, site, rate, head);
  const Range tile = tile_rows(index, queries);
  const TileSpans spans(key_spans, tile);

  u32* key_words = reinterpret_cast<u32*>(dynamic_shared());
  T* own_queries = reinterpret_cast<T*>(key_words + WINDOW + STRIP);
  T* keys = own_queries + TILE * PITCH;
  T* values = keys + WINDOW * PITCH;

  if (!spans.reach.empty()) start_copy<TILE>(own_queries, {q + column, u32(q_stride)}, tile);
  const PositionBias bias(bias_table, heads, head);
  Result result;
  float peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
  for (int start = spans.reach.begin; start < spans.reach.end; start += WINDOW) {
    const Range window = spans.reach.part(start, WINDOW);
    if (start > spans.reach.begin) __syncthreads();
    start_copy<WINDOW>(keys, {kv + kv_start + column, u32(kv_stride)}, window);
    start_copy<WINDOW>(values, {kv + kv_start + width + column, u32(kv_stride)}, window);
    if (threadIdx.x < window.size()) key_words[threadIdx.x] = dropout.key_word(start + threadIdx.x);
    const u32 word = dropout.query_word(tile.begin + strip_start() + lane_index());
    const u32 own_words[2] = {shuffle(word, row_in_strip(0)), shuffle(word, row_in_strip(1))};
    wait_for_copies();
    __syncthreads();

    const Strip strip(own_queries, tile.size());
    spans.for_each_piece(window, [&](const Piece& piece) {
      Scores scores = strip.dot(keys, piece);
      bias.add_to<false>(scores, start + piece.start - tile.begin - strip_start());
      UNROLL for (int row = 0; row < 2; ++row) {
        float peak = peaks[row];
        UNROLL for (int i = 0; i < 4; ++i) {
          float& score = scores.at(row, i);
          score = piece.attends(row, i) ? score * (score_scale() * LOG2_E) : __int_as_float(0xff800000);
          peak = fmaxf(peak, score);
        }
        peak = warp_reduce<4>(peak, Max());
        const float decay = fast_exp2(peaks[row] - peak);
        peaks[row] = peak;
        totals[row] *= decay;
        UNROLL for (int i = 0; i < 4 * STEPS; ++i) result.at(row, i) *= decay;
        UNROLL for (int i = 0; i < 4; ++i) {
          const float weight = fast_exp2(scores.at(row, i) - peak);
          totals[row] += weight;
          scores.at(row, i) = dropout.keeps(own_words[row], key_words[piece.start + column_in_piece(i)]) ? weight : 0.f;
        }
      }
      add_weighted(result, scores, values, piece);
    });
  }

  float scales[2];
  UNROLL for (int row = 0; row < 2; ++row) {
    const int offset = strip_start() + row_in_strip(row);
    float* target = offset < tile.size() ? log_sum_exp + head * queries + tile.begin + offset : nullptr;
    scales[row] = finish_softmax(peaks[row], totals[row], spans.own[row].empty(), dropout, target);
  }
  const Rounded rounded(result, scales[0], scales[1]);
  rounded.store({out + column, width}, tile, strip_start());
  cast.store(0, head, rounded, tile.begin + strip_start());
}
