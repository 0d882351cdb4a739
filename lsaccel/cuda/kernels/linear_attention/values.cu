// What has the values' shape, from the products within a chunk and the state at one of its ends:
//
//   forward:   out[c] = scores[c] v[c] + queries[c] S[c]
//   backward:  d_v[c] = scores[c]^T d_out[c] + keys[c] dS[c + 1]
//
// A block takes one tile of the columns of one head of one chunk. With `add`, it adds to what `result` holds.
#define STRIPS 2
#include <linear_attention/chunks.cuh>

KERNEL(THREADS) chunk_values(const T* scores, const T* source, i64 source_start, i64 source_stride, const T* left,
                             const T* states, const Marks* marks, T* result, i64 result_start, i64 result_stride,
                             i64 add, i64 backward, i64 heads, i64 rows, i64 reversed) {
  T* const tiles = reinterpret_cast<T*>(dynamic_shared());
  const Scan scan(rows, reversed);
  const i64 own = blockIdx.x / VALUE_TILES;
  const int tile = blockIdx.x % VALUE_TILES, head = u32(own) % u32(heads), chunk = u32(own) / u32(heads);
  const auto stage = [&](int step) { return tiles + step % 2 * 2 * AREA; };
  const auto value_window = [&](auto* matrix, i64 start, i64 stride, u64 mask) {
    return scan.window(matrix, start + head * VALUE_SIZE, stride, VALUE_SIZE, tile, chunk, mask);
  };

  start_copy(stage(0), whole_tile(scores + own * TILE * TILE, TILE, 0, 0));
  const int key_tiles = scan.is_entered(marks, chunk + backward) ? KEY_TILES : 0;
  start_copy(stage(0) + AREA, value_window(source, source_start, source_stride, marks[chunk].real));
  end_stage();

  Accumulator sums;
  _Pragma("unroll 1") for (int step = 0; step <= key_tiles; ++step) {
    if (step < key_tiles) {
      const T* state = states + (own + backward * heads) * PADDED_KEYS * PADDED_VALUES;
      start_copy(stage(step + 1), whole_tile(left + own * TILE * PADDED_KEYS, PADDED_KEYS, 0, step));
      start_copy(stage(step + 1) + AREA, whole_tile(state, PADDED_VALUES, step, tile));
    }
    end_stage();
    wait_for_stage<1>();
    if (step == 0 && backward) {
      multiply<true, false>(sums, stage(step), stage(step) + AREA);
    } else {
      multiply<false, false>(sums, stage(step), stage(step) + AREA);
    }
    __syncthreads();
  }
  store_tile(sums, tiles, value_window(result, result_start, result_stride, scan.present(chunk)), add);
}
