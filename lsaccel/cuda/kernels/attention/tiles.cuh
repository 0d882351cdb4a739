// How attention over sentences is tiled.
//
// A block owns a tile of consecutive rows of one head, wherever sentences happen to begin, and each warp
// owns a strip of 16 of them. The rows that a tile's spans name pass through a window in shared memory.
// A warp visits them in pieces of 16, and only where its own spans reach.
#pragma once

#include <attention/strips.cuh>

constexpr int TILE = TILE_WARPS * STRIP;
static_assert(TILE <= WINDOW && WINDOW <= THREADS && WINDOW % 4 == 0);

DEVICE int strip_start() { return threadIdx.x / WARP * STRIP; }

// Empty if the tile lies past the last row.
DEVICE Range tile_rows(int tile, int rows) { return {tile * TILE, min(tile * TILE + TILE, rows)}; }

// Sixteen rows of a window, and which of them each of a lane's two rows attends to.
struct Piece {
  int start;
  u32 masks[2];
  u32 covered;  // the rows that any of the strip attends to

  DEVICE bool attends(int row, int column) const { return masks[row] >> (column / 2 * 8 + column % 2) & 1; }

  // Other rows may hold NaN, which a zero weight would not cancel, so the first row stands in for them.
  DEVICE const T* row_in(const T* window, int row) const {
    return window + (start + (covered >> row & 1 ? row : 0)) * PITCH;
  }
};

// The spans of a lane's two rows, and the range that holds all spans of the tile.
struct TileSpans {
  Range own[2], reach;

  DEVICE TileSpans(const int2* spans, Range tile) {
    UNROLL for (int row = 0; row < 2; ++row) own[row] = span_of(spans, tile, strip_start() + row_in_strip(row));
    UNROLL for (int first = 0; first < TILE; first += WARP) {
      reach = reach.joined(span_of(spans, tile, first + lane_index()));
    }
    reach = {warp_min(reach.begin), warp_max(reach.end)};
  }

  template <class Visit>
  DEVICE void for_each_piece(Range window, Visit visit) const {
    Range local[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const Range span = {max(own[row].begin - window.begin, 0), min(own[row].end, window.end) - window.begin};
      local[row] = span.empty() ? Range{} : span;
    }
    const auto first_row_from = [&](int position) {
      const auto first = [&](Range span) { return span.end > position ? max(span.begin, position) : NO_ROW; };
      return warp_min(min(first(local[0]), first(local[1])));
    };
    for (int next = first_row_from(0); next != NO_ROW;) {
      Piece piece = {next};
      next = first_row_from(piece.start + STRIP);
      const auto below = [&](int row) { return (1u << min(max(row - piece.start, 0), STRIP)) - 1; };
      UNROLL for (int row = 0; row < 2; ++row) piece.masks[row] = below(local[row].end) & ~below(local[row].begin);
      piece.covered = warp_or(piece.masks[0] | piece.masks[1]);
      UNROLL for (int row = 0; row < 2; ++row) piece.masks[row] >>= column_in_piece(0);
      visit(piece);
    }
  }
};

// A warp's own 16 rows, as the left operand of a product.
struct Strip {
  Fragment steps[STEPS];

  // `tile` is the tile's first row in shared memory; rows past its `rows` are never read.
  DEVICE Strip(const T* tile, int rows) {
    const T* row = tile + min(strip_start() + int(lane_index() % 16), rows - 1) * PITCH + lane_index() / 16 * 8;
    UNROLL for (int step = 0; step < STEPS; ++step) steps[step] = load_matrices(row + 16 * step);
  }

  // [16, 16]: the dot product of each own row with each row of the piece.
  DEVICE Scores dot(const T* window, const Piece& piece) const {
    const T* row = piece.row_in(window, lane_index() % 8 + lane_index() / 16 * 8) + lane_index() / 8 % 2 * 8;
    Scores scores;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const Fragment other = load_matrices(row + 16 * step);
      multiply_add<T>(scores.tiles[0], steps[step], other.words[0], other.words[1]);
      multiply_add<T>(scores.tiles[1], steps[step], other.words[2], other.words[3]);
    }
    return scores;
  }
};

// result [16, HEAD_SIZE] += weights [16, 16] times the rows of the piece.
DEVICE void add_weighted(Result& result, Scores& weights, const T* window, const Piece& piece) {
  Fragment left;
  UNROLL for (int i = 0; i < 4; ++i) left.words[i] = pack(weights.at(i % 2, i & 2), weights.at(i % 2, (i & 2) + 1));
  const T* row = piece.row_in(window, lane_index() % 16) + lane_index() / 16 * 8;
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const Fragment other = load_matrices_transposed(row + 16 * step);
    multiply_add<T>(result.tiles[2 * step], left, other.words[0], other.words[1]);
    multiply_add<T>(result.tiles[2 * step + 1], left, other.words[2], other.words[3]);
  }
}
