// What attention over sentences needs to write a result in FP8, by rows and by columns as in fp8/cast.cuh. The result
// is [rows, PARTS * heads * HEAD_SIZE], and a block has a tile of one head in each part.
//
// It takes three launches. One warp guesses the scale from a sample of an input. Then a block for each head
// (blockIdx.x) and tile (blockIdx.y) casts, and notes the largest magnitude. The last launch, of fewer blocks, compares
// the two, and does all that work again if the guess did not fit.
#pragma once

#include <attention/tiles.cuh>
#include <fp8/scales.cuh>

static_assert(TILE == 64 && STEPS <= TILE_WARPS);

// `notes` has the guessed exponent, then the largest magnitude. `scale` is for the last launch.
#define CAST_PARAMETERS u8 *by_rows, u8 *by_columns, float *notes, float *scale, i64 pitch, i64 tiles
#define CAST_ARGUMENTS by_rows, by_columns, notes, scale, pitch, tiles

// Samples 32 chunks, each from an evenly spaced query's own row, or with `of_keys` from that of its middle key.
// Rows outside the spans may hold anything.
KERNEL(WARP) guess_scale(const T* matrix, const int2* key_spans, float* notes, i64 queries, i64 of_keys, i64 first,
                         i64 width, i64 stride, i64 scaled) {
  const i64 query = lane_index() * queries / WARP, column = first + lane_index() * (width / CHUNK) / WARP * CHUNK;
  const int2 span = key_spans[query];
  const i64 row = of_keys ? (i64(span.x) + span.y) / 2 : query;
  const Chunk sample = span.x < span.y ? load<true>(matrix + row * stride, column, stride).widen() : Chunk{};
  const float largest = warp_reduce(largest_of(sample, 0.f), MaxOrNan());
  if (lane_index() == 0) notes[0] = exponent_for(largest, scaled), notes[1] = 0.f;
}

// A warp's strips in FP8. What it is never given stays zero.
template <class Format>
struct StripBytes {
  float factor, largest = 0.f;
  u32 words[PARTS][2][STEPS] = {};

  DEVICE void round(int part, const Rounded& strip) {
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      float values[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        values[j] = unpack<T>(strip.words[i % 2][i / 2 * 2 + j / 2], j % 2);
        largest = max_or_nan(largest, fabsf(values[j]));
        values[j] *= factor;
      }
      words[part][i % 2][i / 2] = Format::round(values[0], values[1], values[2], values[3]);
    }
  }
};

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

// `compute(head, index, bytes)` rounds a tile's results into `bytes`. AGAIN makes it the last launch.
template <class Format, bool AGAIN, class Compute>
DEVICE void cast_tiles(u32 heads, int rows, CAST_PARAMETERS, Compute compute) {
  const auto cast_tile = [&](u32 head, u32 index, int exponent) {
    StripBytes<Format> bytes = {power_of_two(-exponent)};
    compute(head, index, bytes);
    __syncthreads();
    UNROLL for (int part = 0; part < PARTS; ++part) TileBytes::write(part, bytes.words[part]);
    __syncthreads();
    const Range tile = tile_rows(index, rows);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      const u32 column = (part * heads + head) * HEAD_SIZE;
      TileBytes::store_by_rows(part, {by_rows + column, PARTS * heads * HEAD_SIZE}, tile);
      if (tile.begin < pitch) TileBytes::store_by_columns(part, {by_columns + column * pitch + tile.begin, u32(pitch)});
    }
    return bytes.largest;
  };
  const int guessed = int(notes[0]);
  if constexpr (AGAIN) {
    const int exponent = settle<Format>(guessed, notes[1]);
    if (blockIdx.x + threadIdx.x == 0) *scale = scale_for(exponent, notes[1]);
    for (u32 item = blockIdx.x; exponent != guessed && item < heads * tiles; item += gridDim.x) {
      cast_tile(item % heads, item / heads, exponent);
      __syncthreads();
    }
  } else {
    // Magnitudes, a NaN too, are in the order of their bits, so the maximum is the same in every run.
    const int largest = warp_max(__float_as_uint(fabsf(cast_tile(blockIdx.x, blockIdx.y, guessed))));
    if (lane_index() == 0) atomicMax(reinterpret_cast<int*>(notes + 1), largest);
  }
}
