// What every attention kernel on tensor cores takes, and where it puts its results.
#pragma once

#include <attention/strips.cuh>

#define FORWARD_PARAMETERS                                                                                          \
  const T *__restrict__ q, const T *__restrict__ kv, const int2 *__restrict__ key_spans, T *__restrict__ out,       \
      float *__restrict__ log_sum_exp, i64 kv_start, i64 heads, const u64 *seed, i64 site, float rate, i64 queries, \
      i64 q_stride, i64 kv_stride, const T *bias_table
#define FORWARD_ARGUMENTS \
  q, kv, key_spans, out, log_sum_exp, kv_start, heads, seed, site, rate, queries, q_stride, kv_stride, bias_table

#define BACKWARD_PARAMETERS                                                                                            \
  const T *__restrict__ d_out, const T *__restrict__ q, const T *__restrict__ kv, const T *__restrict__ out,           \
      const float *__restrict__ log_sum_exp, const int2 *__restrict__ key_spans, const int2 *__restrict__ query_spans, \
      T *d_q, T *d_kv, float *d_q_sums, i64 kv_start, i64 heads, const u64 *seed, i64 site, float rate, i64 queries,   \
      i64 keys, i64 q_stride, i64 kv_stride, i64 packed, const T *bias_table, float *bias_sums
#define BACKWARD_ARGUMENTS                                                                                        \
  d_out, q, kv, out, log_sum_exp, key_spans, query_spans, d_q, d_kv, d_q_sums, kv_start, heads, seed, site, rate, \
      queries, keys, q_stride, kv_stride, packed, bias_table, bias_sums

// A kernel's results are its parts: `out` alone, or dQ, dK and dV. A `Cast` gets each strip of those that it takes.
// The others are in fp8/attention/.
struct NoCast {
  static DEVICE constexpr bool takes(int part) { return false; }
  DEVICE void store(int part, u32 head, const Rounded& strip, int first_row) {}
};

// The three parts of the gradient. What the cast takes is never stored in 16 bits.
template <class Cast>
struct Gradients {
  T *d_q, *d_kv;
  u32 width, kv_start, kv_stride;
  bool packed;
  Cast& cast;

  DEVICE Gradients(T* d_q, T* d_kv, u32 width, u32 kv_start, u32 kv_stride, bool packed, Cast& cast)
      : d_q(d_q), d_kv(d_kv), width(width), kv_start(kv_start), kv_stride(kv_stride), packed(packed), cast(cast) {}

  DEVICE u32 d_q_stride() const { return packed ? kv_stride : width; }

  DEVICE void store(int part, u32 head, const Rounded& strip, Range tile, int strip_start) const {
    if (cast.takes(part)) return cast.store(part, head, strip, tile.begin + strip_start);
    T* first = part ? (packed ? d_q : d_kv) + kv_start - width : d_q;
    strip.store({first + part * width + head * HEAD_SIZE, part ? kv_stride : d_q_stride()}, tile, strip_start);
  }

  // `sums` has a row for each strip of `d_q`, and may be null.
  DEVICE void store_with_sums(int part, u32 head, const Rounded& strip, Range tile, int strip_start,
                              float* sums) const {
    store(part, head, strip, tile, strip_start);
    if (!sums || (part && !packed) || strip_start >= tile.size()) return;
    const i64 row = (tile.begin + strip_start) / STRIP;
    strip.store_column_sums(sums + row * d_q_stride() + part * width + head * HEAD_SIZE);
  }
};
