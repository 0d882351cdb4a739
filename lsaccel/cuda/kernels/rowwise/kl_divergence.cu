// The terms of a Kullback-Leibler divergence, p * (log p - log_q), over `count` elements, and their gradients.
// `target` is log p with LOG_TARGET, and p otherwise. A thread takes one chunk.
#include <common/common.cuh>

DEVICE i64 first_element() { return (i64(blockIdx.x) * THREADS + threadIdx.x) * CHUNK; }

// Zeros for a null tensor.
DEVICE Chunk read(const float* x, i64 count) {
  const i64 first = first_element();
  if (!x) return {};
  return (first + CHUNK <= count ? load<true>(x, first, count) : load<false>(x, first, count)).widen();
}

DEVICE void write(float* y, i64 count, const Chunk& chunk) {
  const i64 first = first_element();
  if (!y) return;
  if (first + CHUNK <= count) store<true>(y, first, count, chunk);
  else store<false>(y, first, count, chunk);
}

DEVICE float log_or_zero(float p) { return p == 0.f ? 0.f : logf(p); }

KERNEL(THREADS) kl_terms_forward(const float* log_q, const float* target, float* terms, i64 count) {
  const Chunk x = read(log_q, count), t = read(target, count);
  Chunk y;
  UNROLL for (int i = 0; i < CHUNK; ++i) {
    y[i] = LOG_TARGET ? expf(t[i]) * (t[i] - x[i]) : t[i] * (log_or_zero(t[i]) - x[i]);
  }
  write(terms, count, y);
}

// Each element of `d_terms` serves `run` terms in a row. Where p is zero, its gradient is NaN, as in PyTorch.
KERNEL(THREADS) kl_terms_backward(const float* d_terms, const float* log_q, const float* target, float* d_log_q,
                                  float* d_target, i64 run, i64 count) {
  const Chunk x = read(log_q, count), t = read(target, count);
  i64 index = first_element() / run, left = (index + 1) * run - first_element();
  Chunk d_x, d_t;
  UNROLL for (int i = 0; i < CHUNK; ++i) {
    const float upstream = first_element() + i < count ? d_terms[index] : 0.f, p = LOG_TARGET ? expf(t[i]) : t[i];
    const float slope = LOG_TARGET ? p * (t[i] - x[i] + 1.f) : p == 0.f ? not_a_number() : logf(p) - x[i] + 1.f;
    d_x[i] = -upstream * p, d_t[i] = upstream * slope;
    if (--left == 0) ++index, left = run;
  }
  write(d_log_q, count, d_x), write(d_target, count, d_t);
}
