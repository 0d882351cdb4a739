// What the kernels of beam search share: the columns of its tables, as in ops/decoding/tables.py, and a way
// to go through a block's values from the best down.
#pragma once

#include <common/common.cuh>

struct Sentence { int source_begin, source_end, prefix_width, most_tokens, finished; };
struct Link { int token, parent; };  // an entry's token, and the entry before it
struct Choice { int row, token; };   // a hypothesis of the next step; its row is negative where there is none
struct Ending { int entry, token, length; };
struct Progress { int next_index, slots, next_entry, remaining; };

// A larger key has the larger value, or the same value and the smaller index. 0 is no key, and so is the key
// of NaN and of minus infinity.
DEVICE u64 key_of(float value, int index) {
  if (!(value > minus_infinity())) return 0;
  const u32 bits = __float_as_uint(value + 0.f);
  return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~u32(index);
}
DEVICE float value_in(u64 key) {
  const u32 bits = key >> 32;
  return float_from_bits(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}
DEVICE int index_in(u64 key) { return ~u32(key); }

DEVICE u64 warp_best(u64 key) {
  UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) key = max(key, shuffle_xor(key, distance));
  return key;
}

// Calls `visit(rank, key)` in every thread for the block's keys, largest first, until it returns false.
// `own` is the thread's largest key, and `after(key)` its next one.
template <int BLOCK, class After, class Visit>
DEVICE void visit_best(u64 own, After after, Visit visit) {
  __shared__ u64 by_warp[2][BLOCK / WARP];
  u64 of_warp = warp_best(own);
  for (int rank = 0;; ++rank) {
    if (threadIdx.x % WARP == 0) by_warp[rank & 1][threadIdx.x / WARP] = of_warp;
    __syncthreads();
    u64 best = 0;
    UNROLL for (int warp = 0; warp < BLOCK / WARP; ++warp) best = max(best, by_warp[rank & 1][warp]);
    if (best == 0 || !visit(rank, best)) return;
    if (of_warp != best) continue;
    if (own == best) own = after(best);
    of_warp = warp_best(own);
  }
}
