// The gradients that have the keys' shape. With scores.cu's names, and E the decay between two rows:
//
//   d_scores = s d_out v^T, for the pairs that see each other
//   d_q = (d_scores E) k + s exp(G) (d_out S[c]^T)
//   d_k = (d_scores E)^T q + exp(G_L - G) (v dS[c + 1]^T)
//   d_g[t] = sum over i >= t of (q_i d_q_i - k_i d_k_i) + the rows' sums of S[c + 1] dS[c + 1]
//
// Most of d_g's terms cancel. Each is therefore made of the same rounded factors on both sides, and the last
// from its parts, not from the rounded S[c + 1].
//
// A block takes one tile of the key columns of one head of one chunk. With `add`, it adds to d_q and d_k.
#define STRIPS 1
#include <linear_attention/decays.cuh>

// This thread's quarter of a row's sum of a * b.
DEVICE float quarter_of_row_product(const T* a, const T* b) {
  float sum = 0.f;
  UNROLL for (int i = 0; i < QUARTER; i += CHUNK) {
    const int at = threadIdx.x / 4 * PITCH + threadIdx.x % 4 * QUARTER + i;
    const Chunk x = load<true>(a, at, AREA).widen(), y = load<true>(b, at, AREA).widen();
    UNROLL for (int j = 0; j < CHUNK; ++j) sum += x[j] * y[j];
  }
  return sum;
}

KERNEL(THREADS, 2) key_gradients(const T* q, i64 q_start, i64 q_stride, const T* k, i64 k_start, i64 k_stride,
    const T* v,
                                 i64 v_start, i64 v_stride, const T* gates, float gate_scale, const T* d_out,
                                 const T* states, const T* d_states, const Marks* all_marks, T* d_q_matrix,
                                 T* d_k_matrix, T* d_gates, i64 add, i64 heads, i64 rows, i64 reversed) {
  __shared__ float carried[TILE], written[TILE / 16][TILE];
  T* const tiles = reinterpret_cast<T*>(dynamic_shared());
  const Scan scan(rows, reversed);
  const i64 own = blockIdx.x / KEY_TILES;
  const int tile = blockIdx.x % KEY_TILES, head = u32(own) % u32(heads), chunk = u32(own) / u32(heads);
  const Marks marks = all_marks[chunk];
  const bool entered = scan.is_entered(all_marks, chunk), left_again = scan.is_entered(all_marks, chunk + 1);
  const bool crossed = entered && left_again && !marks.starts;
  const float scale = 1.f / sqrtf(KEY_SIZE);

  const auto stage = [&](int step) { return tiles + step % 2 * 4 * AREA; };
  const auto key_window = [&](auto* matrix, i64 start, i64 stride, u64 mask) {
    return scan.window(matrix, start + head * KEY_SIZE, stride, KEY_SIZE, tile, chunk, mask);
  };
  const auto start_step = [&](int step) {
    T* const to = stage(step);
    if (step < VALUE_TILES) {
      constexpr i64 STATE = PADDED_KEYS * PADDED_VALUES;
      start_copy(to, scan.window(d_out, head * VALUE_SIZE, heads * VALUE_SIZE, VALUE_SIZE, step, chunk, marks.real));
      start_copy(to + AREA, scan.window(v, v_start + head * VALUE_SIZE, v_stride, VALUE_SIZE, step, chunk, marks.real));
      if (entered) start_copy(to + 2 * AREA, whole_tile(states + own * STATE, PADDED_VALUES, tile, step));
      if (left_again) {
        start_copy(to + 3 * AREA, whole_tile(d_states + (own + heads) * STATE, PADDED_VALUES, tile, step));
      }
    } else {
      start_copy(to, key_window(q, q_start, q_stride, marks.real));
      start_copy(to + AREA, key_window(k, k_start, k_stride, marks.real));
      start_copy(to + 2 * AREA, key_window(gates, 0, heads * KEY_SIZE, marks.real));
    }
    end_stage();
  };

  // The sums over the value columns.
  Accumulator d_scores, d_q, d_k;
  float state_product = 0.f;
  _Pragma("unroll 1") for (int step = -1; step < VALUE_TILES; ++step) {
    start_step(step + 1);
    if (step < 0) continue;
    wait_for_stage<1>();
    const T *d_out_tile = stage(step), *v_tile = d_out_tile + AREA, *state = v_tile + AREA, *d_state = state + AREA;
    multiply<false, true>(d_scores, d_out_tile, v_tile);
    if (entered) multiply<false, true>(d_q, d_out_tile, state);
    if (left_again) multiply<false, true>(d_k, v_tile, d_state);
    if (crossed) state_product += quarter_of_row_product(state, d_state);
    __syncthreads();
  }
  state_product = warp_reduce<4>(state_product, Sum());
  wait_for_stage<0>();

  T *const q_tile = stage(VALUE_TILES), *const k_tile = q_tile + AREA, *const gate_tile = k_tile + AREA;
  T *const pairs = gate_tile + AREA, *const left = stage(VALUE_TILES + 1), *const right = left + AREA;
  float* const sums = reinterpret_cast<float*>(right + AREA);
  sum_log_decays(sums, gate_tile, marks, gate_scale);
  if (threadIdx.x % 4 == 0) {
    carried[threadIdx.x / 4] = state_product * fast_exp2(sums[(TILE - 1) * PITCH + threadIdx.x / 4]);
  }

  // The terms through the states.
  Accumulator d_sums;
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    float2 column_sum = {};
    UNROLL for (int pair = 2 * piece; pair < 2 * piece + 2; ++pair) {
      d_q.set(pair, d_q.get(pair) * decay_since_entry(sums, marks, pair) * scale);
      d_k.set(pair, d_k.get(pair) * decay_until_exit(sums, marks, pair));
      const float2 through_key = read_pair(k_tile, pair) * d_k.get(pair);
      d_sums.set(pair, read_pair(q_tile, pair) * d_q.get(pair) - through_key);
      column_sum = column_sum + through_key;
    }
    UNROLL for (int distance = 4; distance < WARP; distance *= 2) {
      column_sum = column_sum + float2{shuffle_xor(column_sum.x, distance), shuffle_xor(column_sum.y, distance)};
    }
    float* const to = written[warp_row() / 16] + column_of(2 * piece);
    if (lane_index() < 4) to[0] = column_sum.x, to[1] = column_sum.y;
  }

  // The terms within the chunk.
  keep_visible(d_scores, marks, scale);
  for (Level level = first_level(sums); level.exists(); level = level.next()) {
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      write_pair(left, pair, read_pair(q_tile, pair) * level.query_factor(sums, pair));
      write_pair(right, pair, read_pair(k_tile, pair) * level.key_factor(sums, pair));
      write_pair(pairs, pair, level.within_blocks(d_scores.get(pair), pair));
    }
    __syncthreads();
    Accumulator d_left, d_right;
    multiply<false, false>(d_left, pairs, right);
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      d_q.add(pair, d_left.get(pair) * level.query_factor(sums, pair));
      d_sums.add(pair, d_left.get(pair) * read_pair(left, pair));
    }
    multiply<true, false>(d_right, pairs, left);
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      d_k.add(pair, d_right.get(pair) * level.key_factor(sums, pair));
      d_sums.add(pair, d_right.get(pair) * read_pair(right, pair) * -1.f);
    }
    __syncthreads();
  }
  const u64 present = scan.present(chunk);
  store_tile(d_q, left, key_window(d_q_matrix, q_start, q_stride, present), add);
  store_tile(d_k, right, key_window(d_k_matrix, k_start, k_stride, present), add);

  UNROLL for (int pair = 0; pair < PAIRS; ++pair) write_pair(sums, pair, d_sums.get(pair));
  float through_state = carried[threadIdx.x % TILE];
  UNROLL for (int strip = 0; strip < TILE / 16; ++strip) through_state += written[strip][threadIdx.x % TILE];
  __syncthreads();
  const u64 decaying = marks.real & ~marks.starts;
  running_sums<true>([&](int row, int column) { return sums[row * PITCH + column]; },
                     [&](int row, int column, float sum) {
                       T& gate = gate_tile[row * PITCH + column];
                       const float gradient = (sum + through_state) * log_decay_slope(to_float(gate), gate_scale);
                       gate = from_float<T>(decaying >> row & 1 ? gradient : 0.f);
                     });
  store_tile(gate_tile, key_window(d_gates, 0, heads * KEY_SIZE, present));
}
