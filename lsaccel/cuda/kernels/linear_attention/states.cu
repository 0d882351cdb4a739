// The states between chunks, [chunks, heads, PADDED_KEYS, PADDED_VALUES], each stored with the chunk that it enters:
//
//   forward:   S[c + 1] = diag(decays[c]) S[c] + keys[c]^T v[c]
//   backward:  dS[c] = diag(decays[c]) dS[c + 1] + queries[c]^T d_out[c]
//
// The first term is absent where a sentence starts in chunk c, which cuts the chunks into independent runs.
// A block carries one tile of one head's state, in fp32, through the runs that begin in its share of the chunks.
// A long run is bound by the time of one step, so half of the block's warps copy while the others multiply.
#define STRIPS 2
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

KERNEL(2 * THREADS, 2) chunk_states(const T* left, const T* right, i64 right_start, i64 right_stride,
                                    const float* decays, const Marks* marks, T* states, i64 backward, i64 share,
                                    i64 heads, i64 rows, i64 reversed) {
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

  Step ahead = {};  // each lane reads the marks for one of 32 steps, so that a step seldom waits for them
  const auto start_step = [&](int step) {
    const int turn = (step - begin) % WARP, chunk = chunk_of(step);
    if (turn == 0) ahead = read_step(step + lane_index());
    const u64 real = shuffle(ahead.real, turn);
    const int flags = shuffle(ahead.stored + 2 * ahead.carried, turn);
    Stage& stage = stages[u32(step) % STAGES];
    if (threadIdx.x == 0) stage.stored = flags & 1, stage.carried = flags >> 1;
    if (!flags) return;
    const i64 own = chunk * int(heads) + head;
    const int start = right_start + head * VALUE_SIZE, column = 4 * threadIdx.x;
    start_copy(stage.left, whole_tile(left + own * TILE * PADDED_KEYS, PADDED_KEYS, 0, key_tile));
    start_copy(stage.right, scan.window(right, start, right_stride, VALUE_SIZE, value_tile, chunk, real));
    const float* own_decays = decays + (key_tile * TILE + column) + own * PADDED_KEYS;
    if (column < TILE) start_vector_copy(stage.decays + column, own_decays);
  };

  Accumulator state;
  const auto finish_step = [&](int step) {
    const Stage& stage = stages[u32(step) % STAGES];
    if (!stage.stored) return;
    Accumulator update;
    multiply<true, false>(update, stage.left, stage.right);
    if (stage.carried) {
      UNROLL for (int pair = 0; pair < PAIRS; ++pair) update.add(pair, state.get(pair) * stage.decays[row_of(pair)]);
    }
    state = update;
    T* const target = states + i64((chunk_of(step) + !backward) * int(heads) + head) * PADDED_KEYS * PADDED_VALUES;
    store_tile(state, staging, whole_tile(target, PADDED_VALUES, key_tile, value_tile));
  };

  _Pragma("unroll 1") for (int step = begin - (STAGES - 1); step < end; ++step) {
    if (step >= begin) wait_for_stage<STAGES - 2>();
    if (threadIdx.x < THREADS) {
      if (step + STAGES - 1 < end) start_step(step + STAGES - 1);
      end_stage();
    } else if (step >= begin) {
      finish_step(step);
    }
  }
}
