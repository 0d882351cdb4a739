// What the warps of attention/hopper/pipeline.cuh know of their own rows, and what they hold in registers.
#pragma once

#include <attention/strips.cuh>
#include <common/swizzling.cuh>

constexpr int GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WARP, GROUPS = TILE_WARPS / GROUP_WARPS;
constexpr int TILE = TILE_WARPS * STRIP, GROUP_ROWS = GROUP_WARPS * STRIP, BLOCK_THREADS = THREADS + GROUP_THREADS;
constexpr int PANEL = 64, PANELS = WINDOW / PANEL;  // one product takes a panel of a window's rows
static_assert(HEAD_SIZE == 64 && WINDOW % PANEL == 0 && WINDOW <= GROUP_THREADS);

// The range that holds the spans of COUNT rows of a tile, from `first` on.
template <int COUNT>
DEVICE Range reach_of(const int2* spans, Range tile, int first) {
  Range reach;
  UNROLL for (int i = 0; i < COUNT; i += WARP) reach = reach.joined(span_of(spans, tile, first + i + lane_index()));
  return {warp_min(reach.begin), warp_max(reach.end)};
}

struct OwnTile {
  const int2* spans;
  Range rows, reach;

  DEVICE OwnTile(const int2* spans, int index, int all_rows)
      : spans(spans), rows{index * TILE, min(index * TILE + TILE, all_rows)}, reach(reach_of<TILE>(spans, rows, 0)) {}

  // A range all of whose rows some own row attends to. It is usually the whole reach.
  DEVICE Range unbroken() const {
    const Range a = span_of(spans, rows, 0), b = span_of(spans, rows, rows.size() - 1);
    return a.empty() ? b : b.begin <= a.end && a.begin <= b.end ? a.joined(b) : a;
  }

  // A bit for each of the 32 rows from `begin` on, set if some own row attends to it.
  DEVICE u32 covered(int begin) const {
    const auto below = [&](int row) { return u32((1ull << min(max(row - begin, 0), WARP)) - 1); };
    u32 bits = 0;
    _Pragma("unroll 1") for (int offset = lane_index(); offset < TILE; offset += WARP) {
      const Range span = span_of(spans, rows, offset);
      bits |= below(span.end) & ~below(span.begin);
    }
    return warp_or(bits);
  }
};

// A warp's 16 rows by a window's rows.
struct WindowScores {
  Accumulator<PANEL / 8> panels[PANELS];

  // Calls `each(row, column, index)` for a lane's elements. `at` takes the row and the index.
  template <class Each>
  static DEVICE void for_each(Each each) {
    UNROLL for (int index = 0; index < WINDOW / 4; ++index) {
      UNROLL for (int row = 0; row < 2; ++row) each(row, column_in_piece(index), index);
    }
  }

  DEVICE float& at(int row, int index) { return panels[index / 16].at(row, index % 16); }
  DEVICE void pin_all() { for_each([&](int row, int, int index) { pin(at(row, index)); }); }

  // 16 of the columns.
  struct Piece {
    WindowScores& whole;
    int first;
    DEVICE float& at(int row, int index) { return whole.at(row, first + index); }
  };

  template <class Each>
  DEVICE void for_each_piece(Each each) {
    UNROLL for (int i = 0; i < WINDOW / STRIP; ++i) {
      Piece piece = {*this, 4 * i};
      each(piece, i * STRIP);
    }
  }
};

// The rows of the tile that a warp owns.
struct OwnStrip {
  int start;        // within the tile
  Range spans[2];   // of a lane's two rows
  Range every;      // the rows that all 16 attend to
  Range of_group;   // holds the spans of the warpgroup
  int rows[2];      // a lane's two; the tile's last row stands in for those past its end

  DEVICE OwnStrip(const OwnTile& tile) : start(warp_index() * STRIP) {
    UNROLL for (int row = 0; row < 2; ++row) {
      spans[row] = span_of(tile.spans, tile.rows, start + row_in_strip(row));
      rows[row] = min(tile.rows.begin + start + row_in_strip(row), tile.rows.end - 1);
    }
    every = {warp_max(max(spans[0].begin, spans[1].begin)), warp_min(min(spans[0].end, spans[1].end))};
    of_group = reach_of<GROUP_ROWS>(tile.spans, tile.rows, start / GROUP_ROWS * GROUP_ROWS);
  }

  // Sets to minus infinity the scores outside the spans, for the window that starts at row `begin`.
  DEVICE void mask(WindowScores& scores, int begin) const {
    if (begin >= every.begin && begin + WINDOW <= every.end) return;
    WindowScores::for_each([&](int row, int column, int index) {
      const Range span = spans[row];
      const bool attends = u32(begin + column - span.begin) < u32(max(span.size(), 0));
      if (!attends) scores.at(row, index) = minus_infinity();
    });
  }
};

// A warp's own rows of a matrix, as the left operand of products. Rows that attend to nothing may hold NaN,
// and read as zeros.
struct OwnOperand {
  Fragment steps[STEPS];

  DEVICE OwnOperand(Columns<const T> matrix, const OwnStrip& own) {
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32* words = reinterpret_cast<const u32*>(matrix.at(own.rows[row], column_in_piece(0)));
      const u32 kept = own.spans[row].empty() ? 0 : ~0u;
      UNROLL for (int i = 0; i < 2 * STEPS; ++i) pin(steps[i / 2].words[i % 2 * 2 + row] = words[4 * i] & kept);
    }
  }

  // Starts the dot product of each own row with each row of a window's matrix.
  DEVICE void start_dot(WindowScores& scores, const T* matrix) const {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      UNROLL for (int step = 0; step < STEPS; ++step) {
        const SwizzledMatrix right = SwizzledMatrix::at(matrix).from(panel * PANEL, 2 * step);
        start_product<T, true>(scores.panels[panel].tiles, steps[step], right, step > 0);
      }
    }
  }
};

// A sum of windows' rows, each with a weight for each own row.
struct WeightedSum {
  Result result;
  Fragment weights[WINDOW / STRIP];

  DEVICE WeightedSum() { pin_all(); }

  // `weight` is called as by `WindowScores::for_each`.
  template <class Weight>
  DEVICE void set_weights(Weight weight) {
    UNROLL for (int i = 0; i < WINDOW / 4; ++i) {
      const int row = i % 2, index = i / 2 * 2;
      const float first = weight(row, column_in_piece(index), index);
      weights[i / 4].words[i % 4] = pack(first, weight(row, column_in_piece(index + 1), index + 1));
    }
    UNROLL for (int i = 0; i < WINDOW / 4; ++i) pin(weights[i / 4].words[i % 4]);
  }

  DEVICE void set_weights(WindowScores& scores) {
    scores.pin_all();
    set_weights([&](int row, int, int index) { return scores.at(row, index); });
  }

  DEVICE void start_adding(const T* matrix) {
    UNROLL for (int piece = 0; piece < WINDOW / STRIP; ++piece) {
      start_product<T, false>(result.tiles, weights[piece], SwizzledMatrix::at(matrix).from(piece * STRIP, 0), true);
    }
  }

  DEVICE void pin_all() {
    UNROLL for (int i = 0; i < 8 * STEPS; ++i) pin(result.at(i % 2, i / 2));
  }
};
