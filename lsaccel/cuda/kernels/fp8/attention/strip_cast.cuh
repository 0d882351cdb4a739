// The `Cast` for long sequences and large heads. Each warp transposes its own strips in registers, so it needs no
// barrier and no shared memory, but writes only half a sector of each column.
#pragma once

#include <fp8/attention/cast.cuh>

template <class Format>
struct StripCast : Rounding<Format> {
  DEVICE void store(int part, u32 head, const Rounded& strip, int first_row) {
    const Layouts& to = this->layouts(part);
    const u32 column = this->first_column(part, head);
    if (first_row >= to.rows) return;
    UNROLL for (int step = 0; step < STEPS; step += 4) {
      u32 words[2][4] = {};
      UNROLL for (int i = 0; i < 8 && step + i / 2 < STEPS; ++i) {
        words[i % 2][i / 2] = this->round(strip, i % 2, step + i / 2);
      }
      UNROLL for (int i = 0; i < 4 && step + i < STEPS; i += 2) {
        store_by_columns(to, words[0] + i, words[1] + i, column, 16 * (step + i), first_row);
      }
      UNROLL for (int i = 0; i < 2; ++i) store_by_rows(to, words[i], column, 16 * step, first_row + row_in_strip(i));
    }
    if (first_row + STRIP >= to.rows) to.pad(column, first_row + STRIP);
    this->store_kv_sums(part, head, strip, first_row);
  }

  DEVICE void finish_tile(u32 head, u32 index) const {}

  // Each lane of a quad gets one step of the row.
  static DEVICE void store_by_rows(const Layouts& to, u32 (&words)[4], u32 column, int offset, int row) {
    transpose_in_quad(words);
    offset += lane_index() % 4 * 16;
    if (row < to.rows && offset < HEAD_SIZE) store_run(to.by_rows.at(row, column + offset), words, 0x5410, 0x7632);
  }

  // Each lane gets one column of two steps. A byte of the top row travels with the one eight rows below.
  static DEVICE void store_by_columns(const Layouts& to, const u32* top, const u32* bottom, u32 column, int offset,
                                      int first_row) {
    u32 words[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      words[i] = transpose_matrix(pick_bytes(top[i / 2], bottom[i / 2], i % 2 ? 0x7362 : 0x5140));
    }
    transpose_in_quad(words);
    offset += lane_index() % 4 * CHUNK + lane_index() / 4;
    if (offset < HEAD_SIZE) store_run(to.by_columns.at(column + offset, first_row), words, 0x6420, 0x7531);
  }

  // Each word has two bytes of the run's `front` half, and two of its `back` half.
  static DEVICE void store_run(u8* target, const u32 (&w)[4], u32 front, u32 back) {
    store_vector(reinterpret_cast<uint4*>(target), {pick_bytes(w[0], w[1], front), pick_bytes(w[2], w[3], front),
                                                    pick_bytes(w[0], w[1], back), pick_bytes(w[2], w[3], back)});
  }
};
