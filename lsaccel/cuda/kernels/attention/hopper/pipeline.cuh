// How attention over long sequences runs on Hopper, for heads of 64.
//
// A block takes one tile of rows of one head after another. Each of its TILE_WARPS warps keeps a strip of the tile
// in registers, and four warps multiply as a warpgroup. One more warpgroup only copies: the rows that the tile's
// spans name pass through a ring of STAGES windows in shared memory. While a warpgroup turns one window's scores
// into weights, the tensor cores sum the window before, and then serve the other warpgroups.
#pragma once

#include <attention/hopper/queue.cuh>

struct Window {
  T first[WINDOW * HEAD_SIZE], second[WINDOW * HEAD_SIZE];  // K and V, or Q and dO, each a SwizzledMatrix
  union {
    u32 key_words[WINDOW];
    QueryFacts facts[WINDOW];
  };
};
static_assert(sizeof(Window) % 1024 == 0);

// The windows, and how many of them a warp has been through.
struct Ring {
  struct Shared {
    Window windows[STAGES];
    PhaseBarrier filled[STAGES], freed[STAGES];
    PhaseBarrier finished;
    TileQueue queue;
  };
  Shared& shared;
  u32 count = 0;

  // The whole block must call this.
  DEVICE Ring() : shared(aligned_shared<Shared>()) {
    if (threadIdx.x < STAGES) {
      shared.filled[threadIdx.x].initialize(GROUP_THREADS + DROPS * GROUP_WARPS);
      shared.freed[threadIdx.x].initialize(TILE_WARPS);
    }
    if (threadIdx.x == 0) shared.finished.initialize(TILE_WARPS), shared.queue.initialize();
    __syncthreads();
  }

  // For the copying warpgroup. Rows that no own row attends to may hold NaN, which a zero weight would not cancel,
  // so they become zeros. `add_row(window, offset, row, covered)` supplies what else a row needs.
  template <class AddRow>
  DEVICE void fill(const OwnTile& tile, Columns<const T> first, Columns<const T> second, AddRow add_row) {
    const int thread = threadIdx.x % GROUP_THREADS, own_row = thread / 8, column = thread % 8 * CHUNK;
    const int place = own_row * HEAD_SIZE + (column ^ own_row % 8 * CHUNK);
    const Range unbroken = tile.unbroken();
    for (int begin = tile.reach.begin; begin < tile.reach.end; begin += WINDOW, ++count) {
      Window& window = shared.windows[count % STAGES];
      shared.freed[count % STAGES].wait(count / STAGES - 1);
      const auto copy_32_rows = [&](int start, u32 covered) {
        UNROLL for (int offset = 0; offset < WARP; offset += GROUP_THREADS / 8) {
          const int row = begin + start + offset + own_row, to = place + (start + offset) * HEAD_SIZE;
          const bool wanted = covered == ~0u || covered >> own_row >> offset & 1;
          copy_or_clear_async(window.first + to, first.at(row, column), wanted);
          copy_or_clear_async(window.second + to, second.at(row, column), wanted);
        }
      };
      bool own_covered = true;
      if (begin >= unbroken.begin && begin + WINDOW <= unbroken.end) {
        UNROLL for (int start = 0; start < WINDOW; start += WARP) copy_32_rows(start, ~0u);
      } else {
        _Pragma("unroll 1") for (int start = 0; start < WINDOW; start += WARP) {
          const u32 covered = tile.covered(begin + start);
          copy_32_rows(start, covered);
          if (thread / WARP == start / WARP) own_covered = covered >> lane_index() & 1;
        }
      }
      if (thread < WINDOW) add_row(window, thread, begin + thread, own_covered);
      shared.filled[count % STAGES].arrive_after_copies();
      if (DROPS) shared.filled[count % STAGES].arrive();
    }
  }

  DEVICE void fill_with_keys(const OwnTile& tile, Columns<const T> k, Columns<const T> v, const PairDropout& dropout) {
    fill(tile, k, v, [&](Window& window, int offset, int row, bool) {
      if (DROPS) window.key_words[offset] = dropout.key_word(row);
    });
  }

  // For the other warpgroups. For each window that their spans reach, `pass` does, in order:
  //   start_scores(window), prepare(window, its first row), set_weights(window), start_sums(window).
  // The last of these runs beside the first two of the next window.
  template <class Pass>
  DEVICE void sweep(const OwnTile& tile, const OwnStrip& own, Pass& pass) {
    int begin = tile.reach.begin;
    const auto window_at = [&](int step) -> const Window& { return shared.windows[(count + step) % STAGES]; };
    // It is called a window ahead, while the warpgroup would be waiting for its scores anyway.
    const auto await_window = [&](int step) {
      if (begin + step * WINDOW >= tile.reach.end) return;
      shared.filled[(count + step) % STAGES].wait((count + step) / STAGES);
      show_writes_to_products();
    };
    const auto free_window = [&](int step) { shared.freed[(count + step) % STAGES].arrive(); };
    const auto advance = [&] { begin += WINDOW, ++count; };
    const auto start_scores = [&] { begin_batch(), pass.start_scores(window_at(0)), end_batch(); };
    const auto start_sums = [&] { begin_batch(), pass.start_sums(window_at(-1)), end_batch(); };
    const auto skip_to = [&](int row) {
      _Pragma("unroll 1") for (; begin < min(row, tile.reach.end); advance()) await_window(1), free_window(0);
    };

    await_window(0);
    skip_to(own.of_group.begin - (WINDOW - 1));
    if (begin < own.of_group.end) {
      start_scores();
      await_window(1);
      wait_for_batches<0>();
      pass.prepare(window_at(0), begin);
      pass.set_weights(window_at(0));
      _Pragma("unroll 1") for (advance(); begin < own.of_group.end; advance()) {
        start_scores();
        start_sums();
        await_window(1);
        wait_for_batches<1>();
        pass.prepare(window_at(0), begin);
        wait_for_batches<0>();
        free_window(-1);
        pass.set_weights(window_at(0));
      }
      start_sums();
      wait_for_batches<0>();
      free_window(-1);
    }
    skip_to(NO_ROW);
  }

  // A barrier for all but the copying warpgroup, for one use.
  DEVICE void finish() {
    shared.finished.arrive();
    shared.finished.wait(0);
  }
};

// Runs `copy` in the copying warpgroup, which needs few registers, and `compute` in the others, which get the rest.
template <class Copy, class Compute>
DEVICE void split_roles(Copy copy, Compute compute) {
  constexpr int AT_START = 64 * 1024 / BLOCK_THREADS / 8 * 8;
  if (warp_index() >= TILE_WARPS) {
    lower_registers<COPYING_REGISTERS>();
    copy();
    wait_for_copies();
  } else {
    raise_registers<(AT_START * (GROUPS + 1) - COPYING_REGISTERS) / GROUPS / 8 * 8>();
    compute();
  }
}
