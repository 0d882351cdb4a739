// y[row] = dropout(scale * table[ids[row]] + position_table[positions[row]]) over [rows, WIDTH].
#include <random.cuh>

constexpr bool WHOLE = WIDTH % CHUNK == 0;
constexpr int CHUNKS = (WIDTH + CHUNK - 1) / CHUNK;
constexpr int ITEMS = WHOLE && sizeof(T) == 2 ? 4 : 2;

DEVICE bool inside(i64 index, i64 size) { return index >= 0 && index < size; }

// A block takes FORWARD_THREADS * FORWARD_ITEMS consecutive chunks.
KERNEL(FORWARD_THREADS) embedding_forward(const int* ids, const T* table, const int* positions, const T* position_table,
                                          T* y, i64 rows, i64 vocabulary, i64 position_count, float scale,
                                          const u64* seed, i64 site, float rate) {
  const i64 first = i64(blockIdx.x) * FORWARD_THREADS * FORWARD_ITEMS + threadIdx.x;
  int id[FORWARD_ITEMS], position[FORWARD_ITEMS];
  UNROLL for (int item = 0; item < FORWARD_ITEMS; ++item) {
    const i64 row = u64(first + item * FORWARD_THREADS) / CHUNKS;
    id[item] = row < rows ? ids[row] : -1;
    position[item] = row < rows && position_table ? positions[row] : -1;
  }
  Packed<T> words[FORWARD_ITEMS] = {}, places[FORWARD_ITEMS] = {};
  UNROLL for (int item = 0; item < FORWARD_ITEMS; ++item) {
    const int column = u64(first + item * FORWARD_THREADS) % CHUNKS * CHUNK;
    if (inside(id[item], vocabulary)) words[item] = load<WHOLE>(table + i64(id[item]) * WIDTH, column, WIDTH);
    if (id[item] >= 0 && inside(position[item], position_count)) {
      places[item] = load<WHOLE>(position_table + i64(position[item]) * WIDTH, column, WIDTH);
    }
  }
  const Dropout dropout(seed, site, rate);
  UNROLL for (int item = 0; item < FORWARD_ITEMS; ++item) {
    const u64 chunk_index = first + item * FORWARD_THREADS;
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

// The backward pass sees the rows sorted by id, through `order`. A block takes WINDOW sorted rows and
// SLAB_CHUNKS chunks of columns, and sums the runs of equal ids that begin there. Only the last of those
// can go past the window, and the whole block follows it. So no two blocks write the same place.
constexpr int LANES = BACKWARD_THREADS / SLAB_CHUNKS, TURNS = WINDOW / LANES, NO_ID = -1;

struct SortedRows {
  const T* d_y;
  const int* ids;
  const i64* order;
  i64 rows;
  int chunk_in_row;
  Dropout dropout;

  DEVICE i64 source(i64 place) const { return inside(place, rows) ? order[place] : -1; }
  DEVICE int id(i64 source) const { return source < 0 ? NO_ID : ids[source]; }
  DEVICE Packed<T> read(i64 source) const { return load<WHOLE>(d_y + source * WIDTH, chunk_in_row * CHUNK, WIDTH); }
  DEVICE Chunk term(const Packed<T>& loaded, i64 source) const {
    Chunk chunk = loaded.widen();
    dropout.apply(chunk, source * CHUNKS + chunk_in_row);
    return chunk;
  }

  // The sum of every LANES-th row from `place` on, while they have the id `wanted`.
  DEVICE Chunk sum_of_run(i64 place, int wanted) const {
    Chunk sums = {};
    for (bool more = true; more; place += ITEMS * LANES) {
      i64 sources[ITEMS];
      bool belongs[ITEMS];
      Packed<T> loaded[ITEMS];
      UNROLL for (int item = 0; item < ITEMS; ++item) sources[item] = source(place + item * LANES);
      UNROLL for (int item = 0; item < ITEMS; ++item) {
        belongs[item] = id(sources[item]) == wanted;
        if (sources[item] >= 0) loaded[item] = read(sources[item]);
      }
      UNROLL for (int item = 0; item < ITEMS; ++item) {
        if (!(more = belongs[item])) break;
        const Chunk chunk = term(loaded[item], sources[item]);
        UNROLL for (int i = 0; i < CHUNK; ++i) sums[i] += chunk[i];
      }
    }
    return sums;
  }
};

KERNEL(BACKWARD_THREADS) add_table_gradient(const T* d_y, const int* ids, const i64* order, T* gradient, i64 rows,
                                            i64 vocabulary, i64 padding_index, float scale, const u64* seed, i64 site,
                                            float rate) {
  // The window's terms, then each lane's sum of the run that goes past it.
  __shared__ Packed<float> terms[WINDOW + LANES][SLAB_CHUNKS];
  __shared__ int window_ids[WINDOW];
  const int lane = threadIdx.x / SLAB_CHUNKS, own = threadIdx.x % SLAB_CHUNKS;
  const SortedRows sorted = {d_y, ids, order, rows, int(blockIdx.y * SLAB_CHUNKS + own), Dropout(seed, site, rate)};
  const int column = sorted.chunk_in_row * CHUNK;
  const i64 begin = i64(blockIdx.x) * WINDOW;

  i64 sources[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; ++turn) sources[turn] = sorted.source(begin + turn * LANES + lane);
  const int id_before = sorted.id(sorted.source(begin - 1)), id_after = sorted.id(sorted.source(begin + WINDOW));
  const auto ours = [&](int id) { return inside(id, vocabulary) && id != padding_index && id != id_before; };
  int id[TURNS];
  Packed<T> loaded[TURNS] = {}, earlier[TURNS] = {};
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    id[turn] = sorted.id(sources[turn]);
    if (sources[turn] >= 0) loaded[turn] = sorted.read(sources[turn]);
  }
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    if (ours(id[turn])) earlier[turn] = load<WHOLE>(gradient + i64(id[turn]) * WIDTH, column, WIDTH);
    if (own == 0) window_ids[turn * LANES + lane] = id[turn];
  }
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    if (ours(id[turn])) terms[turn * LANES + lane][own] = narrow<float>(sorted.term(loaded[turn], sources[turn]));
  }
  __syncthreads();
  const bool goes_past = ours(id_after) && id_after == window_ids[WINDOW - 1];
  if (goes_past) {
    terms[WINDOW + lane][own] = narrow<float>(sorted.sum_of_run(begin + WINDOW + lane, id_after));
    __syncthreads();
  }

  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const int start = turn * LANES + lane;
    if (!ours(id[turn]) || (start > 0 && window_ids[start - 1] == id[turn])) continue;
    int end = start + 1;
    while (end < WINDOW && window_ids[end] == id[turn]) ++end;
    if (end == WINDOW && goes_past) end += LANES;
    Chunk sums = {}, result = earlier[turn].widen();
    for (int place = start; place < end; ++place) {
      const Chunk chunk = terms[place][own].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) sums[i] += chunk[i];
    }
    UNROLL for (int i = 0; i < CHUNK; ++i) result[i] += scale * sums[i];
    store<WHOLE>(gradient + i64(id[turn]) * WIDTH, column, WIDTH, result);
  }
}
