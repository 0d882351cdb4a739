// y = dropout(x), over `count` elements. A block takes THREADS * ITEMS consecutive chunks.
#include <common/random.cuh>

KERNEL(THREADS) dropout(const T* x, T* y, i64 count, const u64* seed, i64 site, float rate) {
  const Dropout dropout(seed, site, rate);
  const i64 first = i64(blockIdx.x) * THREADS * ITEMS + threadIdx.x, whole = count / CHUNK * CHUNK;
  Packed<T> loaded[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = load<true>(x, (first + item * THREADS) * CHUNK, whole);
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    Chunk chunk = loaded[item].widen();
    dropout.apply(chunk, first + item * THREADS);
    store<true>(y, (first + item * THREADS) * CHUNK, whole, chunk);
  }
  if (first == 0 && whole < count) {
    Chunk tail = load<false>(x, whole, count).widen();
    dropout.apply(tail, whole / CHUNK);
    store<false>(y, whole, count, tail);
  }
}
