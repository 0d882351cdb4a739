// The vocabulary of every kernel: 64-bit offsets, chunks of eight elements with arithmetic in fp32,
// and reductions in a fixed order.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <common/intrinsics.cuh>

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32;
constexpr int CHUNK = 8;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -3.402823466e38f;

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

DEVICE float float_from_bits(u32 bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}
DEVICE float not_a_number() { return float_from_bits(0x7fffffffu); }
DEVICE float minus_infinity() { return float_from_bits(0xff800000u); }

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(__half x) { return __half2float(x); }
DEVICE float to_float(__nv_bfloat16 x) { return __bfloat162float(x); }

template <class E> DEVICE E from_float(float x);
template <> DEVICE float from_float<float>(float x) { return x; }
template <> DEVICE __half from_float<__half>(float x) { return __float2half_rn(x); }
template <> DEVICE __nv_bfloat16 from_float<__nv_bfloat16>(float x) { return __float2bfloat16_rn(x); }

// Two neighbours as they lie in memory. 16-bit pairs are rounded by one instruction.
template <class E> struct Pair;
template <> struct Pair<float> {
  float2 both;
  DEVICE void set(float x, float y) { both.x = x, both.y = y; }
};
template <> struct Pair<__half> {
  __half2 both;
  DEVICE void set(float x, float y) { both = __floats2half2_rn(x, y); }
};
template <> struct Pair<__nv_bfloat16> {
  __nv_bfloat162 both;
  DEVICE void set(float x, float y) { both = __floats2bfloat162_rn(x, y); }
};

// Two 16-bit neighbours as one word, and one of them back.
template <class E>
DEVICE u32 pack(float x, float y) {
  Pair<E> pair;
  pair.set(x, y);
  u32 word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

template <class E>
DEVICE float unpack(u32 word, int index) {
  E elements[2];
  memcpy(elements, &word, sizeof(word));
  return to_float(elements[index]);
}

// Eight elements, widened for arithmetic.
struct Chunk {
  float values[CHUNK];
  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

// Eight elements as they lie in memory. Holding these lets several loads be in flight cheaply.
template <class E>
struct alignas(16) Packed {
  static constexpr int WORDS = sizeof(E) * CHUNK / sizeof(uint4);
  uint4 words[WORDS];

  DEVICE Chunk widen() const {
    E elements[CHUNK];
    memcpy(elements, words, sizeof(words));
    Chunk chunk;
    UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] = to_float(elements[i]);
    return chunk;
  }
};

template <class E>
DEVICE Packed<E> narrow(const Chunk& chunk) {
  Pair<E> pairs[CHUNK / 2];
  UNROLL for (int i = 0; i < CHUNK / 2; ++i) pairs[i].set(chunk[2 * i], chunk[2 * i + 1]);
  Packed<E> packed;
  memcpy(packed.words, pairs, sizeof(pairs));
  return packed;
}

// Elements [column, column + 8) of a row of `width`; those past its end read as zero. ALIGNED promises
// a row that is aligned to 16 bytes and made of whole chunks.
template <bool ALIGNED, class E>
DEVICE Packed<E> load(const E* row, i64 column, i64 width) {
  Packed<E> packed = {};
  if constexpr (ALIGNED) {
    if (column < width) packed = *reinterpret_cast<const Packed<E>*>(row + column);
  } else {
    E elements[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; ++i) elements[i] = column + i < width ? row[column + i] : from_float<E>(0.f);
    memcpy(packed.words, elements, sizeof(elements));
  }
  return packed;
}

template <bool ALIGNED, class E>
DEVICE void store(E* row, i64 column, i64 width, const Chunk& chunk) {
  if constexpr (ALIGNED) {
    if (column >= width) return;
    const Packed<E> packed = narrow<E>(chunk);
    UNROLL for (int i = 0; i < Packed<E>::WORDS; ++i) {
      store_vector(reinterpret_cast<uint4*>(row + column) + i, packed.words[i]);
    }
  } else {
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      if (column + i < width) row[column + i] = from_float<E>(chunk[i]);
    }
  }
}

struct Sum { DEVICE float operator()(float a, float b) const { return a + b; } };
struct Max { DEVICE float operator()(float a, float b) const { return fmaxf(a, b); } };

// Reduces over aligned groups of LANES lanes; every lane gets its group's result.
template <int LANES = WARP, class Op>
DEVICE float warp_reduce(float value, Op op) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) value = op(value, shuffle_xor(value, distance));
  return value;
}

// Reduces N values at once over aligned groups of GROUP threads, a multiple of 32. The whole block
// must call it. `scratch` holds N floats a warp, and may be reused only after another barrier.
template <int GROUP, int N, class Op>
DEVICE void group_reduce(float (&values)[N], Op op, float* scratch) {
  UNROLL for (int i = 0; i < N; ++i) values[i] = warp_reduce(values[i], op);
  if constexpr (GROUP > WARP) {
    constexpr int WARPS = GROUP / WARP;
    const int warp = threadIdx.x / WARP, first = warp / WARPS * WARPS;
    if (threadIdx.x % WARP == 0) {
      UNROLL for (int i = 0; i < N; ++i) scratch[warp * N + i] = values[i];
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; ++i) {
      values[i] = scratch[first * N + i];
      UNROLL for (int other = 1; other < WARPS; ++other) values[i] = op(values[i], scratch[(first + other) * N + i]);
    }
  }
}
