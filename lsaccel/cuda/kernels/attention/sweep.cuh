// How attention over long sequences is tiled. Arithmetic sets its time, and not memory traffic.
//
// A warp keeps STRIPS strips of one head in registers, so that each read of shared memory feeds several
// products. The rows that its block's spans name sweep past in windows, the next being copied while one is in
// use. Where all of a warp's rows attend to all of a window, it takes several pieces at a time, without masks.
#pragma once

#include <attention/strips.cuh>

static_assert(WINDOW <= THREADS && WINDOW % STRIP == 0);

struct Window {
  T first[WINDOW * PITCH], second[WINDOW * PITCH];  // K and V, or Q and dO
  union {
    u32 key_words[WINDOW];
    QueryFacts facts[WINDOW];
  };
};

// Pieces from row `start` of a window, to all of which every own row attends.
template <int COUNT>
struct Inside {
  static constexpr int PIECES = COUNT;
  int window_begin, start;

  DEVICE bool attends(int, int, int) const { return true; }
  DEVICE const T* row_in(const T* window, int row) const { return window + (start + row) * PITCH; }
};

// One piece that needs masks.
template <int STRIPS>
struct Edge {
  static constexpr int PIECES = 1;
  int window_begin, start;
  u32 masks[STRIPS][2];
  u32 covered;  // the rows that any own row attends to

  DEVICE bool attends(int strip, int row, int column) const {
    return masks[strip][row] >> (column / 2 * 8 + column % 2) & 1;
  }

  // Other rows may hold NaN, which a zero weight would not cancel, so a covered row stands in for them.
  DEVICE const T* row_in(const T* window, int row) const {
    return window + (start + (covered >> row & 1 ? row : __ffs(covered) - 1)) * PITCH;
  }
};

// The rows that a block owns, of which each warp has STRIPS consecutive strips.
template <int STRIPS>
struct OwnRows {
  static constexpr int TILE = TILE_WARPS * STRIPS * STRIP;
  const int2* spans;
  Range tile;
  Range reach;        // holds the spans of the block
  Range some, every;  // hold the rows that some, and that every one, of the warp's rows attend to

  DEVICE OwnRows(const int2* spans, int index, int rows)
      : spans(spans), tile{index * TILE, min(index * TILE + TILE, rows)} {
    UNROLL for (int first = 0; first < TILE; first += WARP) {
      reach = reach.joined(span_of(spans, tile, first + lane_index()));
    }
    reach = {warp_min(reach.begin), warp_max(reach.end)};
    const Range span = span_of(spans, tile, strip_start(0) + lane_index() % (STRIPS * STRIP));
    some = {warp_min(span.begin), warp_max(span.end)};
    every = {warp_max(span.begin), warp_min(span.end)};
  }

  static DEVICE u32 tiles_for(u32 rows) { return (rows + TILE - 1) / TILE; }
  DEVICE int strip_start(int strip) const { return (threadIdx.x / WARP * STRIPS + strip) * STRIP; }
  DEVICE int offset(int strip, int row) const { return strip_start(strip) + row_in_strip(row); }
  // Rows past the tile's end attend to nothing, so the last one stands in for them.
  DEVICE int row_at(int strip, int row) const { return min(tile.begin + offset(strip, row), tile.end - 1); }

  // Calls `start_filling(window, rows)` a window ahead, and `visit(window, step)` with an `Inside` or an `Edge`.
  template <int PIECES, class Fill, class Visit>
  DEVICE void sweep(Fill start_filling, Visit visit) const {
    static_assert(WINDOW % (PIECES * STRIP) == 0);
    Window* windows = reinterpret_cast<Window*>(dynamic_shared());
    if (!reach.empty()) start_filling(windows[0], reach.part(reach.begin, WINDOW));
    for (int begin = reach.begin, turn = 0; begin < reach.end; begin += WINDOW, turn ^= 1) {
      wait_for_copies();
      __syncthreads();
      if (begin + WINDOW < reach.end) start_filling(windows[turn ^ 1], reach.part(begin + WINDOW, WINDOW));
      if (begin >= every.begin && begin + WINDOW <= every.end) {
        UNROLL for (int start = 0; start < WINDOW; start += PIECES * STRIP) {
          visit(windows[turn], Inside<PIECES>{begin, start});
        }
      } else if (begin < some.end && begin + WINDOW > some.begin) {
        _Pragma("unroll 1") for (int start = 0; start < WINDOW; start += STRIP) {
          const Edge<STRIPS> edge = edge_at(begin, start);
          if (edge.covered) visit(windows[turn], edge);
        }
      }
    }
  }

  // The spans are read again, from the cache, to leave registers to the products.
  DEVICE Edge<STRIPS> edge_at(int window_begin, int start) const {
    Edge<STRIPS> edge = {window_begin, start};
    const int begin = window_begin + start;
    if (begin >= some.end || begin + STRIP <= some.begin) return edge;
    const auto below = [&](int row) { return (1u << min(max(row - begin, 0), STRIP)) - 1; };
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      UNROLL for (int row = 0; row < 2; ++row) {
        const Range span = span_of(spans, tile, offset(strip, row));
        const u32 mask = below(span.end) & ~below(span.begin);
        edge.covered |= mask;
        edge.masks[strip][row] = mask >> column_in_piece(0);
      }
    }
    edge.covered = warp_or(edge.covered);
    return edge;
  }
};

// A warp's own rows of a matrix, as the left operand of products.
template <int STRIPS>
struct Operand {
  Fragment steps[STRIPS][STEPS];

  DEVICE Operand(Columns<const T> matrix, const OwnRows<STRIPS>& own) {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      UNROLL for (int row = 0; row < 2; ++row) {
        const u32* words = reinterpret_cast<const u32*>(matrix.at(own.row_at(strip, row), column_in_piece(0)));
        UNROLL for (int i = 0; i < 2 * STEPS; ++i) steps[strip][i / 2].words[i % 2 * 2 + row] = words[4 * i];
      }
    }
  }

  // Adds the dot product of each own row with each row of the step.
  template <class Step>
  DEVICE void dot(Scores (&scores)[STRIPS][Step::PIECES], const T* window, const Step& step) const {
    const T* row = step.row_in(window, lane_index() % 8 + lane_index() / 16 * 8) + lane_index() / 8 % 2 * 8;
    UNROLL for (int part = 0; part < STEPS; ++part) {
      UNROLL for (int piece = 0; piece < Step::PIECES; ++piece) {
        const Fragment other = load_matrices(row + piece * STRIP * PITCH + 16 * part);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
          multiply_add<T>(scores[strip][piece].tiles[0], steps[strip][part], other.words[0], other.words[1]);
          multiply_add<T>(scores[strip][piece].tiles[1], steps[strip][part], other.words[2], other.words[3]);
        }
      }
    }
  }
};

// results += weights times the rows of the step.
template <int STRIPS, class Step>
DEVICE void add_weighted(Result (&results)[STRIPS], Scores (&weights)[STRIPS][Step::PIECES], const T* window,
                         const Step& step) {
  const T* row = step.row_in(window, lane_index() % 16) + lane_index() / 16 * 8;
  UNROLL for (int piece = 0; piece < Step::PIECES; ++piece) {
    Fragment left[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      Scores& own = weights[strip][piece];
      UNROLL for (int i = 0; i < 4; ++i) left[strip].words[i] = pack(own.at(i % 2, i & 2), own.at(i % 2, (i & 2) + 1));
    }
    UNROLL for (int part = 0; part < STEPS; ++part) {
      const Fragment other = load_matrices_transposed(row + piece * STRIP * PITCH + 16 * part);
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        multiply_add<T>(results[strip].tiles[2 * part], left[strip], other.words[0], other.words[1]);
        multiply_add<T>(results[strip].tiles[2 * part + 1], left[strip], other.words[2], other.words[3]);
      }
    }
  }
}

// Calls `each(strip, row, piece, column)` for a lane's elements of the scores of a step.
template <int STRIPS, int PIECES, class Each>
DEVICE void for_each_score(Scores (&)[STRIPS][PIECES], Each each) {
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    UNROLL for (int column = 0; column < 4; ++column) {
      UNROLL for (int i = 0; i < 2 * STRIPS; ++i) each(i / 2, i % 2, piece, column);
    }
  }
}

// Calls `each(scores, distance)` for each 16 x 16 tile of a step, with how far its first column is past its first row.
template <int STRIPS, class Step, class Each>
DEVICE void for_each_tile(Scores (&scores)[STRIPS][Step::PIECES], const OwnRows<STRIPS>& own, const Step& step,
                          Each each) {
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    const int distance = step.window_begin + step.start - own.tile.begin - own.strip_start(strip);
    UNROLL for (int piece = 0; piece < Step::PIECES; ++piece) each(scores[strip][piece], distance + piece * STRIP);
  }
}

template <class Step>
DEVICE int row_in_window(const Step& step, int piece, int column) {
  return step.start + piece * STRIP + column_in_piece(column);
}

struct KeySource {
  Columns<const T> k, v;
  PairDropout dropout;

  DEVICE void operator()(Window& window, Range rows) const {
    start_copy<WINDOW>(window.first, k, rows);
    start_copy<WINDOW>(window.second, v, rows);
    if (DROPS && threadIdx.x < WINDOW) window.key_words[threadIdx.x] = dropout.key_word(rows.begin + threadIdx.x);
  }
};
