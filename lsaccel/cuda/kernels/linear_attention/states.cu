// The states between chunks, [chunks, heads, PADDED_KEYS, PADDED_VALUES], each stored with the chunk that it enters:
//
//   forward:   S[c + 1] = diag(decays[c]) S[c] + keys[c]^T v[c]
//   backward:  dS[c] = diag(decays[c]) dS[c + 1] + queries[c]^T d_out[c]
//
// The first term is absent where a sentence starts in chunk c, which cuts the chunks into independent runs.
// A block carries one tile of one head's state, in fp32, through the runs that begin in its share of the chunks.
#include <linear_attention/chunks.cuh>

struct alignas(16) Stage {
  T left[AREA], right[AREA];
  float decays[TILE];
  int stored, carried;
};

struct Step {
  u64 real;
  bool stored;   // another chunk needs the state that this step leaves
  bool carried;  // and that state builds on the one before
};

KERNEL(THREADS) chunk_states(const T* left, const T* right, i64 right_start, i64 right_stride, const float* decays,
                             const Marks* marks, T* states, i64 backward, i64 share, i64 heads, i64 rows,
                             i64 reversed) {
  Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());
  T* const staging = reinterpret_cast<T*>(stages + STAGES);
  const Scan scan(rows, reversed);
  const int value_tile = blockIdx.x % VALUE_TILES, key_tile = blockIdx.x / VALUE_TILES % KEY_TILES;
  const int head = blockIdx.x / (VALUE_TILES * KEY_TILES);

  const auto chunk_of = [&](int step) { return backward ? scan.chunks - 1 - step : step; };
  const auto read_step = [&](int step) -> Step {
    if (step >= scan.chunks) return {};
    const int chunk = chunk_of(step);
    const bool entered = scan.is_entered(marks, chunk), left_again = scan.is_entered(marks, chunk + 1);
    return {marks[chunk].real, backward ? entered : left_again, entered && left_again && !marks[chunk].starts};
  };
  const auto next_run = [&](int step) {
    for (;; step += WARP) {
      if (const u32 fresh = ballot(!read_step(step + lane_index()).carried)) {
        return min(step + __ffs(fresh) - 1, scan.chunks);
      }
    }
  };
  const int share_begin = blockIdx.y * share, share_end = share_begin + share;
  if (share <= WARP && !ballot(lane_index() < share && !read_step(share_begin + lane_index()).carried)) return;
  const int begin = next_run(share_begin), end = next_run(share_end);

  // Each lane reads the marks for one of 32 steps, so that a step seldom waits for them.
  Step ahead = {};
  const auto start_step = [&](int step) {
    const int turn = (step - begin) % WARP;
    if (step < end) {
      if (turn == 0) ahead = read_step(step + lane_index());
      const u64 real = shuffle(ahead.real, turn);
      const int flags = shuffle(ahead.stored + 2 * ahead.carried, turn), chunk = chunk_of(step);
      const i64 own = chunk * heads + head;
      Stage& stage = stages[u32(step) % STAGES];
      if (threadIdx.x == 0) stage.stored = flags & 1, stage.carried = flags >> 1;
      if (flags) {
        start_copy(stage.left, whole_tile(left + own * TILE * PADDED_KEYS, PADDED_KEYS, 0, key_tile));
        start_copy(stage.right, scan.window(right, right_start + head * VALUE_SIZE, right_stride, VALUE_SIZE,
                                            value_tile, chunk, real));
        const int column = 4 * threadIdx.x;
        start_vector_copy(stage.decays + column, decays + own * PADDED_KEYS + key_tile * TILE + column, column < TILE);
      }
    }
    end_stage();
  };

  Accumulator state;
  _Pragma("unroll 1") for (int step = begin - (STAGES - 1); step < end; ++step) {
    if (step >= begin) wait_for_stage<STAGES - 2>();
    start_step(step + STAGES - 1);
    const Stage& stage = stages[u32(step) % STAGES];
    if (step < begin || !stage.stored) continue;
    Accumulator update;
    multiply<true, false>(update, stage.left, stage.right);
    if (stage.carried) {
      UNROLL for (int pair = 0; pair < PAIRS; ++pair) update.add(pair, state.get(pair) * stage.decays[row_of(pair)]);
    }
    state = update;
    T* const target = states + ((chunk_of(step) + !backward) * heads + head) * PADDED_KEYS * PADDED_VALUES;
    store_tile(state, staging, whole_tile(target, PADDED_VALUES, key_tile, value_tile));
  }
}
