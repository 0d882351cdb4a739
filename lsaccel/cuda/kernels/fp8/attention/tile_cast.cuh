// The `Cast` for sentences and heads of up to 64, where memory traffic sets the time. Warps keep their bytes in
// registers until the tile is done, and the block then writes them together.
#pragma once

#include <attention/tiles.cuh>
#include <fp8/attention/cast.cuh>

static_assert(TILE == 64 && STEPS <= TILE_WARPS);

// The block's tiles in shared memory, from where both layouts go out in whole sectors.
struct TileBytes {
  static constexpr int RUN = 16, ROW_BYTES = HEAD_SIZE + RUN;

  // Each strip is shifted, so that the rows that `store_by_columns` loads together lie in different banks.
  static DEVICE u8* at(int part, int row, int column) {
    return dynamic_shared() + (part * TILE + row) * ROW_BYTES + (part * TILE + row) / STRIP * 2 * RUN + column;
  }

  static DEVICE void write(int part, const u32 (&words)[2][STEPS]) {
    UNROLL for (int i = 0; i < 4 * STEPS; ++i) {
      const int row = i % 2, chunk = i / 2;
      u8* place = at(part, strip_start() + row_in_strip(row), column_in_piece(2 * chunk));
      *reinterpret_cast<unsigned short*>(place) = words[row][chunk / 2] >> chunk % 2 * 16;
    }
  }

  static DEVICE void store_by_rows(int part, Columns<u8> target, Range tile) {
    UNROLL for (int first = 0; first < TILE * STEPS; first += THREADS) {
      const int row = (first + threadIdx.x) / STEPS, column = (first + threadIdx.x) % STEPS * RUN;
      if (row >= tile.size()) continue;
      const uint4 run = *reinterpret_cast<const uint4*>(at(part, row, column));
      store_vector(reinterpret_cast<uint4*>(target.at(tile.begin + row, column)), run);
    }
  }

  // A warp takes 16 columns. Its matrices have 16-bit elements, each two columns, and their rows are chosen so that a
  // lane gets 16 in a run.
  static DEVICE void store_by_columns(int part, Columns<u8> target) {
    const int lane = lane_index(), column = threadIdx.x / WARP * RUN;
    const int row = lane % 8 / 2 * RUN + lane / 8 * 2 + lane % 2;
    if (column >= HEAD_SIZE) return;
    const auto [a] = load_matrices_transposed(at(part, row, column));
    const auto [b] = load_matrices_transposed(at(part, row + 8, column));
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      const u32 bytes = odd ? 0x7531 : 0x6420;
      store_vector(reinterpret_cast<uint4*>(target.at(column + lane / 4 * 2 + odd, lane % 4 * RUN)),
                   {pick_bytes(a[0], a[1], bytes), pick_bytes(a[2], a[3], bytes), pick_bytes(b[0], b[1], bytes),
                    pick_bytes(b[2], b[3], bytes)});
    }
  }
};

template <class Format>
struct TileCast : Rounding<Format> {
  u32 words[3][2][STEPS] = {};

  DEVICE void store(int part, u32 head, const Rounded& strip, int first_row) {
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) words[part][i % 2][i / 2] = this->round(strip, i % 2, i / 2);
    this->store_kv_sums(part, head, strip, first_row);
  }

  DEVICE void finish_tile(u32 head, u32 index) const {
    __syncthreads();
    UNROLL for (int part = 0; part < 3; ++part) {
      if (this->takes(part)) TileBytes::write(part, words[part]);
    }
    __syncthreads();
    UNROLL for (int part = 0; part < 3; ++part) {
      const Layouts& to = this->layouts(part);
      const u32 column = this->first_column(part, head);
      const Range tile = tile_rows(index, to.rows);
      if (!this->takes(part) || tile.empty()) continue;
      TileBytes::store_by_rows(part, {to.by_rows.at(0, column), to.by_rows.row_bytes}, tile);
      TileBytes::store_by_columns(part, {to.by_columns.at(column, tile.begin), u32(to.pitch)});
      if (tile.end == to.rows && threadIdx.x < WARP) to.pad(column, tile.begin + TILE);
    }
  }
};
