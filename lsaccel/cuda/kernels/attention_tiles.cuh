// The vocabulary of attention on tensor cores.
//
// A block owns a tile of consecutive rows of one head, wherever sentences happen to begin, and each warp
// owns a strip of 16 of them. The rows that a tile's spans name pass through a window in shared memory.
// A warp visits them in pieces of 16, and only where its own spans reach.
#pragma once

#include <attention.cuh>
#include <tensor_core.cuh>

constexpr int STRIP = 16;
constexpr int TILE = TILE_WARPS * STRIP;
constexpr int THREADS = TILE_WARPS * WARP;
constexpr int STEPS = HEAD_SIZE / 16;
constexpr int PITCH = HEAD_SIZE + CHUNK;  // so that any eight consecutive rows lie in different banks
constexpr int ROW_LANES = STEPS > 4 ? 16 : STEPS > 2 ? 8 : 2 * STEPS;  // the lanes that copy one row
constexpr int ROWS_AT_ONCE = THREADS / ROW_LANES;
constexpr int NO_ROW = 0x7fffffff;
static_assert(TILE <= WINDOW && WINDOW <= THREADS && WINDOW % 4 == 0);

DEVICE u32 lane_index() { return threadIdx.x % WARP; }
DEVICE int strip_start() { return threadIdx.x / WARP * STRIP; }

// A lane's part of a [16, 8 * N] matrix of floats. `at` takes the lane's row (0 or 1) and column (0 to 2 N - 1).
template <int N>
struct Accumulator {
  float tiles[N][4] = {};
  DEVICE float& at(int row, int column) { return tiles[column / 2][2 * row + column % 2]; }
};
using Scores = Accumulator<2>;
using Result = Accumulator<2 * STEPS>;

DEVICE int row_in_strip(int row) { return lane_index() / 4 + 8 * row; }
DEVICE int column_in_piece(int column) { return lane_index() % 4 * 2 + column / 2 * 8 + column % 2; }

DEVICE u32 pack(float x, float y) {
  Pair<T> pair;
  pair.set(x, y);
  u32 word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

struct Range {
  int begin = NO_ROW, end = 0;
  DEVICE bool empty() const { return begin >= end; }
  DEVICE int size() const { return end - begin; }
  DEVICE Range joined(Range other) const { return {min(begin, other.begin), max(end, other.end)}; }
  DEVICE Range part(int start, int most) const { return {start, start + min(most, end - start)}; }
};

// Empty if the tile lies past the last row.
DEVICE Range tile_rows(int tile, int rows) { return {tile * TILE, min(tile * TILE + TILE, rows)}; }

DEVICE Range span_of(const int2* spans, Range tile, int offset) {
  int2 span = {};
  if (offset < tile.size()) span = spans[tile.begin + offset];
  return {span.x < span.y ? span.x : NO_ROW, span.x < span.y ? span.y : 0};
}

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

// One head's columns of a matrix in global memory.
template <class E>
struct Columns {
  E* first;
  u32 row_bytes;

  DEVICE Columns(E* first, u32 stride) : first(first), row_bytes(stride * sizeof(E)) {}
  DEVICE E* at(u32 row, u32 column) const { return (E*)((char*)(first + column) + u64(row) * row_bytes); }
};

// The threads copy ROWS_AT_ONCE rows in each pass, and this thread one chunk of them.
DEVICE int copied_row(int pass) { return pass * ROWS_AT_ONCE + threadIdx.x / ROW_LANES; }
DEVICE int copied_column() { return threadIdx.x % ROW_LANES * CHUNK; }
DEVICE bool copies(int pass, Range rows) { return copied_row(pass) < rows.size() && copied_column() < HEAD_SIZE; }

template <int MOST_ROWS>
DEVICE void start_copy(T* window, Columns<const T> source, Range rows) {
  UNROLL for (int pass = 0; pass * ROWS_AT_ONCE < MOST_ROWS; ++pass) {
    const int row = copied_row(pass), column = copied_column();
    copy_async(window + row * PITCH + column, source.at(rows.begin + row, column), copies(pass, rows));
  }
}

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

// Transposes 4 x 4 words among the four lanes that share a row.
DEVICE void transpose_in_quad(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
    UNROLL for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 received = shuffle_xor(upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
  }
}

// A strip's result, scaled and rounded.
struct Rounded {
  u32 words[2][2 * STEPS];

  DEVICE Rounded(Result& result, float top_scale, float bottom_scale) {
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      words[0][i] = pack(result.at(0, 2 * i) * top_scale, result.at(0, 2 * i + 1) * top_scale);
      words[1][i] = pack(result.at(1, 2 * i) * bottom_scale, result.at(1, 2 * i + 1) * bottom_scale);
    }
  }

  DEVICE void store(Columns<T> target, Range tile) const {
    UNROLL for (int row = 0; row < 2; ++row) {
      const int offset = strip_start() + row_in_strip(row);
      T* to = target.at(tile.begin + offset, lane_index() % 4 * CHUNK);
      UNROLL for (int first = 0; first < 2 * STEPS; first += 4) {
        u32 quad[4];
        UNROLL for (int i = 0; i < 4; ++i) quad[i] = words[row][min(first + i, 2 * STEPS - 1)];
        transpose_in_quad(quad);
        if (offset < tile.size() && first + lane_index() % 4 < 2 * STEPS) {
          store_vector(reinterpret_cast<uint4*>(to + first * CHUNK), {quad[0], quad[1], quad[2], quad[3]});
        }
      }
    }
  }

  // Adds the sums of columns 2 * lane and the next to sums[0] and sums[1]; sums[2] and sums[3] are 64 further on.
  DEVICE void add_column_sums(float (&sums)[4]) const {
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      const u32 ones = lane_index() / 4 == i % 8 ? pack(1.f, 1.f) : 0;
      const Fragment into_row_i = i < 8 ? Fragment{{ones, 0, ones, 0}} : Fragment{{0, ones, 0, ones}};
      multiply_add<T>(sums, into_row_i, transpose_matrix(words[0][i]), transpose_matrix(words[1][i]));
    }
  }
};
