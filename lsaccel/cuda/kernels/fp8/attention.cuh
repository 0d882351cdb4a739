// What attention needs to write a result in FP8, by rows and by columns as in fp8/cast.cuh. The result is
// [queries, FP8_PARTS * heads * HEAD_SIZE].
//
// It takes three launches. One warp guesses the scale from a sample of an input. Then attention casts each strip that
// it finishes, and notes the largest magnitude. The last launch compares the two, and does all that work again if the
// guess did not fit.
#pragma once

#include <attention/parameters.cuh>
#include <fp8/scales.cuh>

// `notes` has the guessed exponent, then the largest magnitude. `scale` is null but in the last launch.
#define CAST_PARAMETERS u8 *by_rows, u8 *by_columns, float *notes, float *scale, i64 pitch
#define CAST_ARGUMENTS by_rows, by_columns, notes, scale, pitch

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

// The `Cast` of attention/parameters.cuh. A warp transposes its strip in registers.
template <class Format>
struct StripCast {
  static constexpr int PARTS = FP8_PARTS;
  Columns<u8> by_rows, by_columns;
  float* notes;
  int rows, pitch, exponent;
  float largest = 0.f;

  DEVICE StripCast(u32 heads, int rows, u8* by_rows, u8* by_columns, float* notes, int pitch)
      : by_rows(by_rows, PARTS * heads * HEAD_SIZE), by_columns(by_columns, pitch), notes(notes), rows(rows),
        pitch(pitch), exponent(int(notes[0])) {}

  // For the last launch. Writes the scale, and returns whether the guess was right.
  DEVICE bool settles(float* scale) {
    const int guessed = exponent;
    exponent = settle<Format>(guessed, notes[1]);
    if (blockIdx.x + threadIdx.x == 0) *scale = scale_for(exponent, notes[1]);
    return exponent == guessed;
  }

  // Magnitudes, a NaN too, are in the order of their bits, so the maximum is the same in every run.
  DEVICE void note_largest() const {
    const int bits = warp_max(__float_as_uint(fabsf(largest)));
    if (lane_index() == 0) atomicMax(reinterpret_cast<int*>(notes + 1), bits);
  }

  DEVICE void store(const Rounded& strip, u32 column, int first_row) {
    if (first_row >= rows) return;
    UNROLL for (int step = 0; step < STEPS; step += 4) {
      u32 words[2][4] = {};  // for each of a lane's rows, its four bytes of each of four steps
      UNROLL for (int i = 0; i < 8; ++i) {
        if (step + i / 2 < STEPS) words[i % 2][i / 2] = round(strip.words[i % 2] + 2 * (step + i / 2));
      }
      UNROLL for (int i = 0; i < 4 && step + i < STEPS; i += 2) {
        store_by_columns(words[0] + i, words[1] + i, column, 16 * (step + i), first_row);
      }
      UNROLL for (int row = 0; row < 2; ++row) store_by_rows(words[row], column, 16 * step, first_row + row_in_strip(row));
    }
    if (first_row + STRIP >= rows) pad(column, first_row + STRIP);
  }

  DEVICE u32 round(const u32* pairs) {
    float values[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      values[i] = unpack<T>(pairs[i / 2], i % 2);
      largest = max_or_nan(largest, fabsf(values[i]));
      values[i] *= power_of_two(-exponent);
    }
    return Format::round(values[0], values[1], values[2], values[3]);
  }

  // Each lane of a quad gets one step of the row.
  DEVICE void store_by_rows(u32 (&words)[4], u32 column, int offset, int row) const {
    transpose_in_quad(words);
    offset += lane_index() % 4 * 16;
    if (row < rows && offset < HEAD_SIZE) store_run(by_rows.at(row, column + offset), words, 0x5410, 0x7632);
  }

  // Each lane gets one column of two steps. A byte of the top row travels with the one eight rows below.
  DEVICE void store_by_columns(const u32* top, const u32* bottom, u32 column, int offset, int first_row) const {
    u32 words[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      words[i] = transpose_matrix(pick_bytes(top[i / 2], bottom[i / 2], i % 2 ? 0x7362 : 0x5140));
    }
    transpose_in_quad(words);
    offset += lane_index() % 4 * CHUNK + lane_index() / 4;
    if (offset < HEAD_SIZE) store_run(by_columns.at(column + offset, first_row), words, 0x6420, 0x7531);
  }

  // Each word has two bytes of the run's `front` half, and two of its `back` half.
  static DEVICE void store_run(u8* target, const u32 (&w)[4], u32 front, u32 back) {
    store_vector(reinterpret_cast<uint4*>(target), {pick_bytes(w[0], w[1], front), pick_bytes(w[2], w[3], front),
                                                    pick_bytes(w[0], w[1], back), pick_bytes(w[2], w[3], back)});
  }

  DEVICE void pad(u32 column, int first_row) const {
    _Pragma("unroll 1") for (int i = lane_index(); i < (pitch - first_row) / STRIP * HEAD_SIZE; i += WARP) {
      store_vector(reinterpret_cast<uint4*>(by_columns.at(column + i % HEAD_SIZE, first_row + i / HEAD_SIZE * STRIP)), {});
    }
  }
};

// For kernels with a block for each head (blockIdx.x) and tile (blockIdx.y), which `compute(head, index, cast)` does.
// AGAIN makes it the last launch, of fewer blocks, since those usually find nothing to do.
template <class Format, bool AGAIN, class Compute>
DEVICE void cast_tiles(u32 heads, int rows, CAST_PARAMETERS, u32 tiles, Compute compute) {
  StripCast<Format> cast(heads, rows, by_rows, by_columns, notes, pitch);
  if constexpr (!AGAIN) {
    compute(blockIdx.x, blockIdx.y, cast);
    cast.note_largest();
  } else if (!cast.settles(scale)) {
    for (u32 item = blockIdx.x; item < heads * tiles; item += gridDim.x) {
      compute(item % heads, item / heads, cast);
      __syncthreads();
    }
  }
}

// For kernels whose blocks take their tiles from a queue. The last launch is like the one before.
template <class Format, class Compute>
DEVICE void cast_queue(u32 heads, int rows, CAST_PARAMETERS, Compute compute) {
  StripCast<Format> cast(heads, rows, by_rows, by_columns, notes, pitch);
  if (scale && cast.settles(scale)) return;
  compute(cast);
  if (!scale) cast.note_largest();
}
