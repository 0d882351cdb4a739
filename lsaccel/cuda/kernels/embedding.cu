// y[row] = dropout(scale * table[ids[row]] + position_table[positions[row]]) over [rows, WIDTH].
#include <random.cuh>

constexpr bool WHOLE = WIDTH % CHUNK == 0;
constexpr int CHUNKS = (WIDTH + CHUNK - 1) / CHUNK;

DEVICE Chunk look_up(const T* table, i64 size, i64 index, int column) {
  if (index >= 0 && index < size) return load<WHOLE>(table + index * WIDTH, column, WIDTH).widen();
  Chunk missing;
  UNROLL for (int i = 0; i < CHUNK; ++i) missing[i] = not_a_number();
  return missing;
}

// One thread a chunk.
KERNEL(THREADS) embedding_forward(const int* ids, const T* table, const int* positions, const T* position_table, T* y,
                                  i64 rows, i64 vocabulary, i64 position_count, float scale, const u64* seed, i64 site,
                                  float rate) {
  const i64 chunk_index = i64(blockIdx.x) * THREADS + threadIdx.x, row = chunk_index / CHUNKS;
  if (row >= rows) return;
  const int column = chunk_index % CHUNKS * CHUNK, id = ids[row];
  Chunk chunk = {};
  if (id >= 0) {
    const Chunk word = look_up(table, vocabulary, id, column);
    if (position_table) chunk = look_up(position_table, position_count, positions[row], column);
    UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] += scale * word[i];
    Dropout(seed, site, rate).apply(chunk, chunk_index);
  }
  store<WHOLE>(y + row * WIDTH, column, WIDTH, chunk);
}

// The end of the run of `id` that starts at `begin`. Most runs are short, so the steps double, then halve.
DEVICE i64 end_of_run(const int* ids, const i64* order, i64 begin, i64 rows, int id) {
  i64 last = begin, step = 1;
  while (last + step < rows && ids[order[last + step]] == id) last += step, step *= 2;
  for (step /= 2; step > 0; step /= 2) {
    if (last + step < rows && ids[order[last + step]] == id) last += step;
  }
  return last + 1;
}

// `order` sorts the rows by id. The block at the start of each run sums the run, for 256 columns,
// with its warps taking turns; the other blocks leave. So no two blocks write the same place.
KERNEL(THREADS) add_table_gradient(const T* d_y, const int* ids, const i64* order, T* gradient, i64 rows, i64 vocabulary,
                                   i64 padding_index, float scale, const u64* seed, i64 site, float rate) {
  constexpr int WARPS = THREADS / WARP, ITEMS = WHOLE ? 4 : 1;
  const i64 begin = blockIdx.x;
  const int id = ids[order[begin]];
  if (id < 0 || id >= vocabulary || id == padding_index || (begin > 0 && ids[order[begin - 1]] == id)) return;
  const i64 end = end_of_run(ids, order, begin, rows, id);
  const int warp = threadIdx.x / WARP, chunk_in_row = blockIdx.y * WARP + threadIdx.x % WARP;
  const int column = chunk_in_row * CHUNK;
  const Dropout dropout(seed, site, rate);

  Chunk sums = {};
  for (i64 first = begin + warp; first < end; first += ITEMS * WARPS) {
    i64 sources[ITEMS];
    Packed<T> loaded[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      sources[item] = first + item * WARPS < end ? order[first + item * WARPS] : -1;
    }
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      if (sources[item] >= 0) loaded[item] = load<WHOLE>(d_y + sources[item] * WIDTH, column, WIDTH);
    }
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      if (sources[item] < 0) break;
      Chunk chunk = loaded[item].widen();
      dropout.apply(chunk, sources[item] * CHUNKS + chunk_in_row);
      UNROLL for (int i = 0; i < CHUNK; ++i) sums[i] += chunk[i];
    }
  }

  __shared__ float by_thread[CHUNK][THREADS];
  UNROLL for (int i = 0; i < CHUNK; ++i) by_thread[i][threadIdx.x] = sums[i];
  __syncthreads();
  if (warp > 0) return;
  Chunk result = load<WHOLE>(gradient + i64(id) * WIDTH, column, WIDTH).widen();
  UNROLL for (int i = 0; i < CHUNK; ++i) {
    UNROLL for (int other = 1; other < WARPS; ++other) sums[i] += by_thread[i][threadIdx.x + other * WARP];
    result[i] += scale * sums[i];
  }
  store<WHOLE>(gradient + i64(id) * WIDTH, column, WIDTH, result);
}
