// y = dropout(x), over `count` elements. A block takes THREADS * ITEMS consecutive chunks.
#include <random.cuh>

template <bool WHOLE>
DEVICE void drop_block(const T* x, T* y, i64 count, const Dropout& dropout) {
  const i64 first = i64(blockIdx.x) * THREADS * ITEMS + threadIdx.x;
  Packed<T> loaded[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = load<WHOLE>(x, (first + item * THREADS) * CHUNK, count);
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    Chunk chunk = loaded[item].widen();
    dropout.apply(chunk, first + item * THREADS);
    store<WHOLE>(y, (first + item * THREADS) * CHUNK, count, chunk);
  }
}

KERNEL(THREADS) dropout(const T* x, T* y, i64 count, const u64* seed, i64 site, float rate) {
  const Dropout dropout(seed, site, rate);
  if (count % CHUNK == 0 || blockIdx.x + 1 < gridDim.x) {
    drop_block<true>(x, y, count, dropout);
  } else {
    drop_block<false>(x, y, count, dropout);
  }
}
