// One decoding step: S = diag(exp(g)) S + k^T v, and out = q S / sqrt(KEY_SIZE).
//
// `states` is [2, room, heads, KEY_SIZE, VALUE_SIZE]. A row reads its parent's state from one half and writes its own
// to the other, which is all that reordering a beam takes. A block takes some value columns of one head of one row;
// lanes lie across those, and warps down the keys.
#include <linear_attention/gates.cuh>

constexpr int WARPS = 8, SLAB = WARP * LANE_COLUMNS, SLABS = (VALUE_SIZE + SLAB - 1) / SLAB;
struct alignas(4 * LANE_COLUMNS) Floats { float values[LANE_COLUMNS]; };

KERNEL(WARPS * WARP) linear_attention_step(const T* q, i64 q_start, i64 q_stride, const T* k, i64 k_start, i64 k_stride,
                                           const T* v, i64 v_start, i64 v_stride, const T* gates, float gate_scale,
                                           const int* index, const int* parents, const int* entries, float* states,
                                           T* out, i64 room, i64 heads) {
  __shared__ float queries[KEY_SIZE], keys[KEY_SIZE], decays[KEY_SIZE], by_warp[WARPS][SLAB];
  const i64 row = blockIdx.x / SLABS, head = blockIdx.y;
  const int first_column = blockIdx.x % SLABS * SLAB, offset = threadIdx.x % WARP * LANE_COLUMNS;
  const int column = first_column + offset, parent = parents[row], half = *index & 1;
  const bool real = parent >= 0 && entries[row] >= 0, first_token = *index == 0;

  for (int key = threadIdx.x; key < KEY_SIZE; key += WARPS * WARP) {
    const i64 own = head * KEY_SIZE + key;
    queries[key] = real ? to_float(q[row * q_stride + q_start + own]) / sqrtf(KEY_SIZE) : 0.f;
    keys[key] = real ? to_float(k[row * k_stride + k_start + own]) : 0.f;
    decays[key] = real ? fast_exp2(log2_decay_of(to_float(gates[row * heads * KEY_SIZE + own]), gate_scale)) : 1.f;
  }
  __syncthreads();

  Floats sums = {};
  if (parent >= 0 && column < VALUE_SIZE) {
    Floats value;
    UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) {
      value.values[i] = real ? to_float(v[row * v_stride + v_start + head * VALUE_SIZE + column + i]) : 0.f;
    }
    const auto state_at = [&](int half, i64 row, int key) {
      const i64 own = (half * room + row) * heads + head;
      return reinterpret_cast<Floats*>(states + (own * KEY_SIZE + key) * VALUE_SIZE + column);
    };
    // Several rows of the state are read before any is written, so that their loads overlap.
    constexpr int AT_ONCE = 8;
    for (int first = threadIdx.x / WARP; first < KEY_SIZE; first += AT_ONCE * WARPS) {
      Floats state[AT_ONCE] = {};
      UNROLL for (int turn = 0; turn < AT_ONCE; ++turn) {
        const int key = first + turn * WARPS;
        if (!first_token && key < KEY_SIZE) state[turn] = *state_at(1 - half, parent, key);
      }
      UNROLL for (int turn = 0; turn < AT_ONCE; ++turn) {
        const int key = first + turn * WARPS;
        if (key >= KEY_SIZE) break;
        UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) {
          state[turn].values[i] = state[turn].values[i] * decays[key] + keys[key] * value.values[i];
          sums.values[i] += queries[key] * state[turn].values[i];
        }
        *state_at(half, row, key) = state[turn];
      }
    }
  }
  UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) by_warp[threadIdx.x / WARP][offset + i] = sums.values[i];
  __syncthreads();
  if (threadIdx.x < SLAB && first_column + threadIdx.x < VALUE_SIZE) {
    float total = 0.f;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) total += by_warp[warp][threadIdx.x];
    out[(row * heads + head) * VALUE_SIZE + first_column + threadIdx.x] = from_float<T>(total);
  }
}
