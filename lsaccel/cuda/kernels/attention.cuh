// What every attention kernel shares: the scale of the scores and the dropout mask.
#pragma once

#include <common.cuh>
#include <random.cuh>

constexpr float LN_2 = 0.6931471805599453f;

DEVICE float score_scale() { return 1.f / sqrtf(HEAD_SIZE); }

// Each (head, query) and (head, key) draws an odd word from Philox, and a pair is kept when the product
// of its two words, modulo 2^32, is large enough. Odd words form a group, so the products are uniform
// and pairwise independent, at one multiplication an element whichever way round a kernel holds them.
struct PairDropout : Dropout {
  u64 head_counter;
  u32 limit;

  DEVICE PairDropout(const u64* seed_pointer, i64 site, float rate, int head)
      : Dropout(seed_pointer, site, rate),
        head_counter(u64(head) << 32),
        limit(threshold > 0xffffu ? ~0u : threshold << 16) {}

  DEVICE u32 query_word(int row) const { return active ? philox(seed, site, head_counter | u32(row)).words[0] | 1 : 1; }
  DEVICE u32 key_word(int row) const { return active ? philox(seed, site, head_counter | u32(row)).words[1] | 1 : 1; }
  DEVICE bool keeps(u32 word, u32 other_word) const { return word * other_word > limit; }
};
