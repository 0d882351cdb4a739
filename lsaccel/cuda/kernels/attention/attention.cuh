// What every attention kernel shares: the scale of the scores and the dropout mask.
#pragma once

#include <common/common.cuh>
#include <common/random.cuh>

constexpr float LN_2 = 0.6931471805599453f;

#ifndef SCORE_SCALE
#define SCORE_SCALE (1.f / sqrtf(HEAD_SIZE))
#endif

DEVICE float score_scale() { return SCORE_SCALE; }

// Of N values in each of N neighbouring lanes, returns the sum over those lanes of value (lane % N).
template <int N>
DEVICE float sum_in_turns(float (&values)[N]) {
  UNROLL for (int half = N / 2; half > 0; half /= 2) {
    const bool upper = threadIdx.x & half;
    UNROLL for (int i = 0; i < half; ++i) {
      values[i] = (upper ? values[i + half] : values[i]) + shuffle_xor(upper ? values[i] : values[i + half], half);
    }
  }
  return values[0];
}

// Each (head, query) and (head, key) draws an odd word from Philox, and a pair is kept when the product
// of its two words, modulo 2^32, is large enough. Odd words form a group, so the products are uniform
// and pairwise independent, at one multiplication an element whichever way round a kernel holds them.
struct PairDropout {
  bool active;
  u64 seed;
  i64 site;
  u64 head_counter;
  u32 limit;
  float scale;

  // Has no branches, so that the seed's load overlaps with a kernel's first loads.
  DEVICE PairDropout(const u64* seed_pointer, i64 site, float rate, u32 head)
      : active(seed_pointer != nullptr), seed(active ? *seed_pointer : 0), site(site), head_counter(u64(head) << 32) {
    const u32 threshold = u32(rate * 65536.f + 0.5f);
    limit = threshold > 0xffffu ? ~0u : threshold << 16;
    scale = rate < 1.f ? fast_divide(1.f, 1.f - rate) : 0.f;
  }

  DEVICE u32 query_word(u32 row) const { return active ? philox<true>(seed, site, head_counter | row).words[0] | 1 : 1; }
  DEVICE u32 key_word(u32 row) const { return active ? philox<true>(seed, site, head_counter | row).words[1] | 1 : 1; }
  DEVICE bool keeps(u32 word, u32 other_word) const { return word * other_word > limit; }
};
