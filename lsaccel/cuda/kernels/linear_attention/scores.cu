// All that the decays do to a chunk, so that the kernels that follow are plain matrix products.
// With G the running sum of the log-decays in the chunk, L its last row, and s = 1 / sqrt(KEY_SIZE):
//
//   scores[i, j] = s sum(q_i k_j exp(G_i - G_j)) for j <= i in one sentence    [chunks, heads, TILE, TILE]
//   queries[i] = s q_i exp(G_i), if the entering state reaches row i           [chunks, heads, TILE, PADDED_KEYS]
//   keys[j] = k_j exp(G_L - G_j), if row j reaches the leaving state           the same
//   decays = exp(G_L)                                                          [chunks, heads, PADDED_KEYS]
//
// A block takes one head of one chunk.
#define STRIPS 1
#include <linear_attention/decays.cuh>

KERNEL(THREADS, 2) chunk_scores(const T* q, i64 q_start, i64 q_stride, const T* k, i64 k_start, i64 k_stride,
                                const T* gates, float gate_scale, const int2* spans, Marks* all_marks, T* scores,
                                T* queries, T* keys, float* decays, i64 heads, i64 rows, i64 reversed) {
  T* const q_tile = reinterpret_cast<T*>(dynamic_shared());
  T *const k_tile = q_tile + AREA, *const left = k_tile + AREA, *const right = left + AREA;
  float* const sums = reinterpret_cast<float*>(right + AREA);
  const Scan scan(rows, reversed);
  const int head = blockIdx.x % u32(heads), chunk = blockIdx.x / u32(heads);
  const i64 own = blockIdx.x;
  const Marks marks = scan.read_marks(spans, chunk);
  if (head == 0 && threadIdx.x == 0) all_marks[chunk] = marks;
  const float scale = 1.f / sqrtf(KEY_SIZE);

  Accumulator total;
  _Pragma("unroll 1") for (int tile = 0; tile < KEY_TILES; ++tile) {
    const auto source = [&](const T* matrix, i64 start, i64 stride) {
      return scan.window(matrix, start + head * KEY_SIZE, stride, KEY_SIZE, tile, chunk, marks.real);
    };
    start_copy(left, source(gates, 0, heads * KEY_SIZE));
    end_stage();
    start_copy(q_tile, source(q, q_start, q_stride));
    start_copy(k_tile, source(k, k_start, k_stride));
    end_stage();
    wait_for_stage<1>();
    sum_log_decays(sums, left, marks, gate_scale);
    wait_for_stage<0>();

    if (threadIdx.x < TILE) {
      decays[own * PADDED_KEYS + tile * TILE + threadIdx.x] = fast_exp2(sums[(TILE - 1) * PITCH + threadIdx.x]);
    }
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      write_pair(left, pair, read_pair(q_tile, pair) * decay_since_entry(sums, marks, pair) * scale);
      write_pair(right, pair, read_pair(k_tile, pair) * decay_until_exit(sums, marks, pair));
    }
    store_tile(left, whole_tile(queries + own * TILE * PADDED_KEYS, PADDED_KEYS, 0, tile));
    store_tile(right, whole_tile(keys + own * TILE * PADDED_KEYS, PADDED_KEYS, 0, tile));

    for (Level level = first_level(sums); level.exists(); level = level.next()) {
      UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
        write_pair(left, pair, read_pair(q_tile, pair) * level.query_factor(sums, pair));
        write_pair(right, pair, read_pair(k_tile, pair) * level.key_factor(sums, pair));
      }
      __syncthreads();
      Accumulator share;
      multiply<false, true>(share, left, right);
      UNROLL for (int pair = 0; pair < PAIRS; ++pair) total.add(pair, level.within_blocks(share.get(pair), pair));
      __syncthreads();
    }
  }
  keep_visible(total, marks, scale);
  store_tile(total, left, whole_tile(scores + own * TILE * TILE, TILE, 0, 0));
}
