// Where a chunk's rows lie, and how sentences run through chunks. Everything counts in the order of the scan:
// in a reversed scan, the first chunk's first row is the last row of the last chunk in memory.
#pragma once

#include <linear_attention/tiles.cuh>

// A bit for each row of a chunk. Rows that are not real (padding and filler) pass the state on unchanged.
struct alignas(16) Marks {
  u64 real, starts;

  // From the latest start of a sentence to the row itself.
  DEVICE u64 rows_seen_by(int row) const {
    const u64 so_far = (2ull << row) - 1, earlier_starts = (starts & so_far) | 1;
    const int latest = earlier_starts >> 32 ? 63 - __clz(earlier_starts >> 32) : 31 - __clz(earlier_starts);
    return so_far >> latest << latest;
  }
  DEVICE bool sees_entering_state(int row) const { return !(starts & ((2ull << row) - 1)); }
  DEVICE bool reaches_leaving_state(int row) const { return !(starts >> row >> 1); }
};

struct Scan {
  int rows, chunks;
  bool reversed;

  DEVICE Scan(i64 rows, i64 reversed) : rows(rows), chunks((rows + TILE - 1) / TILE), reversed(reversed) {}

  DEVICE int row(int chunk, int offset) const {
    const int position = chunk * TILE + offset;
    return reversed ? chunks * TILE - 1 - position : position;
  }

  // The chunk's rows that exist in memory.
  DEVICE u64 present(int chunk) const {
    const int missing = chunks * TILE - rows;
    if (reversed) return chunk == 0 ? ALL_ROWS << missing : ALL_ROWS;
    return chunk == chunks - 1 ? ALL_ROWS >> (64 - TILE + missing) : ALL_ROWS;
  }

  // One tile of the `size` columns from `start` of a matrix with a row for each token.
  template <class E>
  DEVICE Window<E> window(E* matrix, int start, int stride, int size, int tile, int chunk, u64 mask) const {
    E* const first = matrix + (start + tile * TILE) + i64(row(chunk, 0)) * stride;
    return {first, reversed ? -stride : stride, i64(mask), size % TILE ? size - tile * TILE : TILE};
  }

  // A row is real if it lies in its own span of keys. The whole warp must call this.
  DEVICE Marks read_marks(const int2* spans, int chunk) const {
    Marks marks = {};
    UNROLL for (int first = 0; first < TILE; first += WARP) {
      const int own = row(chunk, first + lane_index());
      const int2 span = own < rows ? spans[own] : int2{};
      const bool real = span.x <= own && own < span.y;
      marks.real |= u64(ballot(real)) << first;
      marks.starts |= u64(ballot(real && own == (reversed ? span.y - 1 : span.x))) << first;
    }
    return marks;
  }

  // Whether a state enters the chunk from the one before. Where none does, none is stored or read.
  DEVICE bool is_entered(const Marks* marks, int chunk) const {
    if (chunk <= 0 || chunk >= chunks) return false;
    const Marks own = marks[chunk];
    return !(own.real & (0 - own.real) & own.starts);
  }
};
