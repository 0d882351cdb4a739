// Ids and row numbers for a padded batch, whose token (sentence, position) is row sentence * length + position.
// A thread takes one row of the output.
#include <common/common.cuh>

DEVICE i64 clamp(i64 value, i64 most) { return value < 0 ? 0 : value > most ? most : value; }

// A bad id becomes one that no vocabulary has. Otherwise a huge one would wrap into the vocabulary, and a negative one
// would be read as the mark of a filler row.
KERNEL(THREADS) narrow_ids(const i64* ids, int* narrowed, i64 rows, i64 ignored) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (row >= rows) return;
  const i64 id = ids[row];
  narrowed[row] = id == int(id) && (id >= 0 || id == ignored) ? int(id) : 0x7FFFFFFF;
}

// positions[row] = row % length
KERNEL(THREADS) padded_positions(int* positions, i64 rows, i64 length) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (row < rows) positions[row] = int(row % length);
}

// bounds [batch, 4], as spans.cu reads them: a sentence's rows, then the first `lengths[sentence]` of them, its keys.
KERNEL(THREADS) padded_bounds(const i64* lengths, int* bounds, i64 batch, i64 length) {
  const i64 sentence = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (sentence >= batch) return;
  const i64 begin = sentence * length;
  bounds[4 * sentence] = bounds[4 * sentence + 2] = int(begin);
  bounds[4 * sentence + 1] = int(begin + length);
  bounds[4 * sentence + 3] = int(begin + (lengths ? clamp(lengths[sentence], length) : length));
}
