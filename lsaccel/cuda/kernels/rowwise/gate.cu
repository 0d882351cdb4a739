// y = gates[index] ? if_open : if_shut, over `count` elements. A null input is zeros. A thread takes one chunk.
#include <common/common.cuh>

KERNEL(THREADS) apply_gate(const int* gates, const T* if_open, const T* if_shut, T* y, i64 index, i64 count) {
  const T* chosen = gates[index] ? if_open : if_shut;
  const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * CHUNK, readable = chosen ? count : 0;
  if (first + CHUNK <= count) store<true>(y, first, count, load<true>(chosen, first, readable).widen());
  else store<false>(y, first, count, load<false>(chosen, first, readable).widen());
}
