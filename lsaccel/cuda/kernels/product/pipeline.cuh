// c = a b on Hopper, for kernels that have more to do with the result than cuBLAS can.
//
// A block makes tiles of 128 x 256. Two warpgroups hold 64 rows of a tile each, in registers. One thread of a third
// feeds them the factors, 64 terms of the sum at a step or 128 in FP8, through a ring of buffers in shared memory.
// The two blocks of a pair work on tiles that lie one above the other, and each reads half of b for both.
#pragma once

#include <common/swizzling.cuh>
#include <common/tensor_map.cuh>

constexpr int BOX = 64, TILE_HEIGHT = 2 * BOX, TILE_WIDTH = 4 * BOX, TILE_CHUNKS = TILE_WIDTH / CHUNK, STAGES = 3;
constexpr int WARP_ROWS = 16, TILE_WARPS = TILE_HEIGHT / WARP_ROWS, ASSISTANTS = 3;
constexpr int BLOCK_THREADS = (TILE_WARPS + 1 + ASSISTANTS) * WARP;
constexpr int QUARTERS = 4;  // of a step, each one instruction

DEVICE int lane_index() { return threadIdx.x % WARP; }

// A lane's share of a tile: of each chunk of eight columns, two neighbours in each of two rows.
struct TileShare {
  // A tile's first product ignores these. But if they have no value, NVRTC 12.8 gives them one inside the loop, and
  // must then wait for each product before it starts the next.
  float values[TILE_CHUNKS][4] = {};

  static DEVICE int row_in_tile(int row) { return threadIdx.x / WARP * WARP_ROWS + row * 8 + lane_index() / 4; }
  static DEVICE int column_in_tile(int chunk) { return chunk * CHUNK + lane_index() % 4 * 2; }
  DEVICE float& at(int row, int chunk, int neighbour) { return values[chunk][2 * row + neighbour]; }
  DEVICE void pin_all() {
    UNROLL for (int i = 0; i < 4 * TILE_CHUNKS; ++i) pin(values[i / 4][i % 4]);
  }
};

struct Nothing {
  template <class... Ignored>
  DEVICE void operator()(Ignored...) const {}
};

// `A` is the type of a's elements. A factor's terms of the sum lie side by side in each of its rows, or with
// TERMS_DOWN one below the other. `Outgoing` is shared memory for the results.
template <class A, bool A_TERMS_DOWN, bool B_TERMS_DOWN, class Outgoing>
struct Pipeline {
  struct Stage { T a[TILE_HEIGHT / BOX][BOX * BOX], b[TILE_WIDTH / BOX][BOX * BOX]; };
  struct Shared {
    Stage stages[STAGES];
    Outgoing outgoing;
    PhaseBarrier filled[STAGES], freed[STAGES];
  };
  Shared& shared;
  const int warp = warp_index();
  u32 count = 0;  // of the steps that this warp has been through

  // Both blocks must call this, whole.
  DEVICE Pipeline() : shared(aligned_shared<Shared>()) {
    if (threadIdx.x < STAGES) {
      shared.filled[threadIdx.x].initialize(1);
      shared.freed[threadIdx.x].initialize(2 * TILE_WARPS);
    }
    if (threadIdx.x == 0) shared.outgoing.initialize();
    sync_pair();
  }

  // `feed` calls `load` for each of the block's tiles, and `compute` calls `multiply`. Each spare warp runs `assist`
  // with its number.
  template <class Feed, class Compute, class Assist = Nothing>
  DEVICE void run(Feed feed, Compute compute, Assist assist = {}) {
    if (warp >= TILE_WARPS) {
      lower_registers<40>();
      if (warp > TILE_WARPS) return assist(warp - TILE_WARPS - 1);
      feed();
      // The other block arrives at this one's barriers, which must last until it is done.
      for (int stage = 0; stage < STAGES; ++stage, ++count) await_free_stage();
    } else {
      raise_registers<232>();
      compute();
      if (lane_index() == 0) wait_for_stores<0>();
    }
  }

  DEVICE void load(const TensorMap& a, const TensorMap& b, int row, int column, int steps) {
    _Pragma("unroll 1") for (int term = 0; term < steps * BOX; term += BOX, ++count) {
      await_free_stage();
      if (lane_index() > 0) continue;
      Stage& stage = shared.stages[count % STAGES];
      PhaseBarrier& filled = shared.filled[count % STAGES];
      expect_bytes(filled, sizeof(Stage));
      UNROLL for (int i = 0; i < TILE_HEIGHT / BOX; ++i) {
        const int first = row + i * BOX;
        load_box(stage.a[i], a, A_TERMS_DOWN ? term : first, A_TERMS_DOWN ? first : term, filled);
      }
      UNROLL for (int i = 0; i < TILE_WIDTH / BOX; ++i) {
        const int first = column + i * BOX;
        load_box_for_pair(stage.b[i], b, B_TERMS_DOWN ? term : first, B_TERMS_DOWN ? first : term, filled, i % 2);
      }
    }
  }

  DEVICE void multiply(TileShare& c, int steps) {
    c.pin_all();
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step, ++count) {
      const Stage& stage = shared.stages[count % STAGES];
      const SwizzledMatrix a = SwizzledMatrix::at(stage.a[warp / 4]), b = SwizzledMatrix::at(stage.b);
      shared.filled[count % STAGES].wait(count / STAGES);
      begin_batch();
      UNROLL for (int quarter = 0; quarter < QUARTERS; ++quarter) {
        const int term = quarter * BOX / QUARTERS;
        start_wide_product<A, A_TERMS_DOWN, B_TERMS_DOWN>(
            c.values, A_TERMS_DOWN ? a.from(term, 0) : a.from(0, term / CHUNK),
            B_TERMS_DOWN ? b.from(term, 0) : b.from(0, term / CHUNK), step > 0 || quarter > 0);
      }
      end_batch();
      wait_for_batches<1>();
      if (step > 0) free_previous_stage();
    }
    wait_for_batches<0>();
    free_previous_stage();
    c.pin_all();
  }

  DEVICE void await_free_stage() { shared.freed[count % STAGES].wait(count / STAGES - 1); }
  DEVICE void free_previous_stage() { arrive_in_pair(shared.freed[(count - 1) % STAGES]); }
};

// A tile in 16 bits on its way out. Each warp sends its own rows.
struct OutgoingTile {
  static constexpr int BOXES = TILE_WIDTH / BOX;
  T boxes[TILE_WARPS][BOXES][WARP_ROWS * BOX];

  DEVICE void initialize() {}

  // Stores the tile at (row, column), in the background. `rounded(row, chunk)` gives a lane's two neighbours.
  template <class Rounded>
  DEVICE void store(const TensorMap& c, int row, int column, Rounded rounded) {
    const int warp = warp_index(), lane = lane_index();
    UNROLL for (int box = 0; box < BOXES; ++box) {
      T* buffer = boxes[warp][box];
      if (lane == 0) wait_for_stores<BOXES - 1>();
      sync_warp();
      UNROLL for (int i = 0; i < BOX / CHUNK; i += 2) {
        const int chunk = box * BOX / CHUNK + i;
        const Fragment words = {rounded(0, chunk), rounded(1, chunk), rounded(0, chunk + 1), rounded(1, chunk + 1)};
        store_matrices(swizzled(buffer, lane % WARP_ROWS, i + lane / WARP_ROWS), words);
      }
      show_writes_to_products();
      sync_warp();
      if (lane == 0) store_box(buffer, c, row + warp * WARP_ROWS, column + box * BOX);
    }
  }
};
