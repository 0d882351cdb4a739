// For each query's row, the keys that it attends to, and for each key's row, the queries that attend to it. blockIdx.y
// says which. Both bounds are [sentences, 4], and are the same for self-attention. A thread takes one row.
#include <common/common.cuh>

// A sentence's rows, and those of them that are keys. The others are padding, which nothing attends to.
struct alignas(16) Bounds {
  int begin, end, first_key, end_key;
};

DEVICE int clamp(int value, int least, int most) { return value < least ? least : value > most ? most : value; }

// The first sentence that ends after `row`, or `sentences` if none does.
DEVICE i64 sentence_of(int row, const Bounds* bounds, i64 sentences) {
  i64 low = 0, high = sentences;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (bounds[middle].end > row) high = middle;
    else low = middle + 1;
  }
  return low;
}

KERNEL(THREADS) row_spans(const Bounds* query_bounds, const Bounds* key_bounds, int2* keys, int2* queries,
                          i64 sentences, i64 query_rows, i64 key_rows, i64 causal) {
  const bool of_key = blockIdx.y == 1;
  const Bounds *own = of_key ? key_bounds : query_bounds, *other = of_key ? query_bounds : key_bounds;
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (row >= (of_key ? key_rows : query_rows)) return;
  int2 span = {};
  const i64 sentence = sentence_of(int(row), own, sentences);
  if (sentence < sentences && own[sentence].begin <= row) {
    const Bounds here = own[sentence], there = other[sentence];
    const int same_position = there.end - (here.end - int(row));  // the two sides end together
    if (!of_key) {
      span = {there.first_key, causal ? clamp(same_position + 1, there.first_key, there.end_key) : there.end_key};
    } else if (here.first_key <= row && row < here.end_key) {
      span = {causal ? clamp(same_position, there.begin, there.end) : there.begin, there.end};
    }
  }
  (of_key ? queries : keys)[row] = span;
}
