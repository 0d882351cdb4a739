// For each of `rows` rows, the rows of its sentence on the other side: those that it attends to, and those that attend
// to it. `own` and `other` are [sentences, 4], and are the same for self-attention. A thread takes one row.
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

KERNEL(THREADS) row_spans(const Bounds* own, const Bounds* other, int* keys, int* queries, i64 sentences, i64 rows,
                          i64 causal) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (row >= rows) return;
  int key_begin = 0, key_end = 0, query_begin = 0, query_end = 0;
  const i64 sentence = sentence_of(int(row), own, sentences);
  if (sentence < sentences && own[sentence].begin <= row) {
    const Bounds here = own[sentence], there = other[sentence];
    const int same_position = there.end - (here.end - int(row));  // the two sides end together
    key_begin = there.first_key;
    key_end = causal ? clamp(same_position + 1, there.first_key, there.end_key) : there.end_key;
    if (here.first_key <= row && row < here.end_key) {
      query_begin = causal ? clamp(same_position, there.begin, there.end) : there.begin;
      query_end = there.end;
    }
  }
  if (keys) keys[2 * row] = key_begin, keys[2 * row + 1] = key_end;
  if (queries) queries[2 * row] = query_begin, queries[2 * row + 1] = query_end;
}
