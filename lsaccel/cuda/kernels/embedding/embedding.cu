// y[row] = dropout(scale * table[ids[row]] + position_table[positions[row]]) over [rows, WIDTH].
#include <common/random.cuh>

constexpr bool WHOLE = WIDTH % CHUNK == 0;
constexpr int CHUNKS = (WIDTH + CHUNK - 1) / CHUNK;

DEVICE bool inside(i64 index, i64 size) { return index >= 0 && index < size; }

// A block takes THREADS * ITEMS consecutive chunks.
KERNEL(THREADS) embedding_forward(const int* ids, const T* table, const int* positions, const T* position_table,
                                  T* y, i64 rows, i64 vocabulary, i64 position_count, float scale,
                                  const u64* seed, i64 site, float rate) {
  const i64 first = i64(blockIdx.x) * THREADS * ITEMS + threadIdx.x;
  int id[ITEMS], position[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const i64 row = u64(first + item * THREADS) / CHUNKS;
    id[item] = row < rows ? ids[row] : -1;
    position[item] = row < rows && position_table ? positions[row] : -1;
  }
  Packed<T> words[ITEMS] = {}, places[ITEMS] = {};
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const int column = u64(first + item * THREADS) % CHUNKS * CHUNK;
    if (inside(id[item], vocabulary)) words[item] = load<WHOLE>(table + i64(id[item]) * WIDTH, column, WIDTH);
    if (id[item] >= 0 && inside(position[item], position_count)) {
      places[item] = load<WHOLE>(position_table + i64(position[item]) * WIDTH, column, WIDTH);
    }
  }
  const Dropout dropout(seed, site, rate);
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const u64 chunk_index = first + item * THREADS;
    if (i64(chunk_index / CHUNKS) >= rows) break;
    const bool missing = id[item] >= vocabulary || (position_table && !inside(position[item], position_count));
    const float factor = id[item] >= 0 && missing ? not_a_number() : scale;
    const Chunk word = words[item].widen();
    Chunk chunk = places[item].widen();
    UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] += factor * word[i];
    dropout.apply(chunk, chunk_index);
    store<WHOLE>(y + chunk_index / CHUNKS * WIDTH, chunk_index % CHUNKS * CHUNK, WIDTH, chunk);
  }
}
