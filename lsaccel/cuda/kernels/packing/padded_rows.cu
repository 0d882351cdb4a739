// Ids and row numbers for a padded batch, whose token (sentence, position) is row sentence * length + position.
// A thread takes one row.
#include <common/common.cuh>

DEVICE i64 clamp(i64 value, i64 most) { return value < 0 ? 0 : value > most ? most : value; }

// An id that int32 cannot hold becomes one that no vocabulary has, instead of wrapping into it.
KERNEL(THREADS) narrow_ids(const i64* ids, int* narrowed, i64 rows) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (row < rows) narrowed[row] = ids[row] == int(ids[row]) ? int(ids[row]) : 0x7FFFFFFF;
}

// positions[row] = row % length
KERNEL(THREADS) padded_positions(int* positions, i64 rows, i64 length) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (row < rows) positions[row] = int(row % length);
}

// key_spans [batch * queries, 2] and query_spans [batch * keys, 2]. A sentence's first `lengths[sentence]` keys are
// real. With `causal`, the queries stand at the last positions of the keys, and none sees a later one.
KERNEL(THREADS) padded_spans(const i64* lengths, int* key_spans, int* query_spans, i64 batch, i64 queries, i64 keys,
                             i64 causal) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x, past = keys - queries;
  if (row < batch * queries) {
    const i64 sentence = row / queries, real = lengths ? clamp(lengths[sentence], keys) : keys;
    key_spans[2 * row] = int(sentence * keys);
    key_spans[2 * row + 1] = int(sentence * keys + (causal ? clamp(past + row % queries + 1, real) : real));
  }
  if (query_spans && row < batch * keys) {
    const i64 sentence = row / keys, key = row % keys;
    const bool real = !lengths || key < lengths[sentence];
    query_spans[2 * row] = int(sentence * queries + (!real ? queries : causal ? clamp(key - past, queries) : 0));
    query_spans[2 * row + 1] = int((sentence + 1) * queries);
  }
}
