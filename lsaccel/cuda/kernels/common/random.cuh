// Counter-based dropout: a mask is a pure function of (seed, site, position), so the backward pass
// regenerates it. Philox4x32-7 (Salmon et al., 2011) gives 16 bits to each element of a chunk.
#pragma once

#include <common/common.cuh>

struct RandomWords { u32 words[4]; };

// Both forms give the same bits. With 64-bit products the compiler uses fewer registers, but more additions.
template <bool SPARE_REGISTERS = false>
DEVICE RandomWords philox(u64 seed, i64 site, u64 counter) {
  u32 k0 = u32(seed), k1 = u32(seed >> 32);
  u32 x0 = u32(counter), x1 = u32(counter >> 32), x2 = u32(site), x3 = u32(u64(site) >> 32);
  UNROLL for (int round = 0; round < 7; ++round) {
    constexpr u32 M0 = 0xD2511F53u, M2 = 0xCD9E8D57u;
    if constexpr (SPARE_REGISTERS) {
      const u64 product0 = u64(x0) * M0, product2 = u64(x2) * M2;
      x0 = u32(product2 >> 32) ^ x1 ^ k0, x1 = u32(product2);
      x2 = u32(product0 >> 32) ^ x3 ^ k1, x3 = u32(product0);
    } else {
      const u32 high0 = __umulhi(x0, M0), low0 = x0 * M0;
      x0 = __umulhi(x2, M2) ^ x1 ^ k0, x1 = x2 * M2;
      x2 = high0 ^ x3 ^ k1, x3 = low0;
    }
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return {{x0, x1, x2, x3}};
}

struct Dropout {
  bool active;
  u64 seed;
  i64 site;
  u32 threshold;  // an element is dropped when its 16 bits fall below this
  float scale;

  DEVICE Dropout(const u64* seed_pointer, i64 site, float rate)
      : active(seed_pointer != nullptr),
        seed(active ? *seed_pointer : 0),
        site(site),
        threshold(u32(rate * 65536.f + 0.5f)),
        scale(threshold < 65536 ? 1.f / (1.f - rate) : 0.f) {}

  // What an active dropout multiplies a chunk by.
  DEVICE Chunk factors(i64 chunk_index) const {
    const RandomWords random = philox(seed, site, chunk_index);
    Chunk chunk;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      const u32 in_high_half = i % 2 ? random.words[i / 2] : random.words[i / 2] << 16;
      chunk[i] = in_high_half >= threshold << 16 ? scale : 0.f;
    }
    return chunk;
  }

  // Multiplies rather than selects, so that a dropped inf or NaN still shows, as in PyTorch.
  DEVICE void apply(Chunk& chunk, i64 chunk_index) const {
    if (!active) return;
    const Chunk by = factors(chunk_index);
    UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] *= by[i];
  }
};
