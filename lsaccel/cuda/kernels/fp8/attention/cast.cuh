// What attention needs to write its results in FP8, by rows and by columns as in fp8/cast.cuh. FP8_PARTS has a bit for
// each part that is cast. They share one scale.
//
// It takes three launches. One warp guesses the scale from a sample of an input. Then attention casts each strip that
// it finishes, and notes the largest magnitude. The last launch compares the two, and does all that work again if the
// guess did not fit.
#pragma once

#include <attention/parameters.cuh>
#include <fp8/attention/notes.cuh>

// The layouts are those of `out` or of `d_q`, and with `kv_` those of `d_kv`. `kv_sums` has a row of dK's and dV's
// column sums for each strip. `scale` is null but in the last launch.
#define CAST_PARAMETERS u8 *by_rows, u8 *by_columns, Notes *notes, float *scale, i64 pitch
#define KV_PARAMETERS u8 *kv_by_rows, u8 *kv_by_columns, float *kv_sums, i64 kv_pitch
#define CAST_ARGUMENTS by_rows, by_columns, notes, scale, pitch
#define KV_ARGUMENTS kv_by_rows, kv_by_columns, kv_sums, kv_pitch
#define QUERY_LAYOUTS Layouts(by_rows, by_columns, queries, (PACKED ? 3 : 1) * heads * HEAD_SIZE, pitch, 0)
#define KEY_LAYOUTS Layouts(kv_by_rows, kv_by_columns, keys, kv_stride, kv_pitch, kv_start - heads * HEAD_SIZE)

// Samples 32 chunks, each from an evenly spaced query's own row, or with `of_keys` from that of its middle key.
// Rows outside the spans may hold anything. `count` launches of attention get that guess.
KERNEL(WARP) guess_scale(const T* matrix, const int2* key_spans, Notes* notes, i64 queries, i64 of_keys, i64 first,
                         i64 width, i64 stride, i64 scaled, i64 count) {
  const i64 query = lane_index() * queries / WARP, column = first + lane_index() * (width / CHUNK) / WARP * CHUNK;
  const int2 span = key_spans[query];
  const i64 row = of_keys ? (i64(span.x) + span.y) / 2 : query;
  const Chunk sample = span.x < span.y ? load<true>(matrix + row * stride, column, stride).widen() : Chunk{};
  const float largest = warp_reduce(largest_of(sample, 0.f), MaxOrNan());
  for (int i = lane_index(); i < count; i += WARP) notes[i] = {float(exponent_for(largest, scaled)), 0.f};
}

// A matrix in both layouts, from column `start` on.
struct Layouts {
  Columns<u8> by_rows, by_columns;
  int rows, pitch;

  DEVICE Layouts(u8* by_rows, u8* by_columns, int rows, u32 width, i64 pitch, i64 start)
      : by_rows(by_rows + start, width), by_columns(by_columns + start * pitch, pitch), rows(rows), pitch(pitch) {}

  // One warp writes the zeros after a head's last rows.
  DEVICE void pad(u32 column, int first_row) const {
    _Pragma("unroll 1") for (int i = lane_index(); i < (pitch - first_row) / STRIP * HEAD_SIZE; i += WARP) {
      u8* run = by_columns.at(column + i % HEAD_SIZE, first_row + i / HEAD_SIZE * STRIP);
      store_vector(reinterpret_cast<uint4*>(run), {});
    }
  }
};

// What the two kinds of `Cast` share. They differ in how a strip's bytes reach memory.
template <class Format>
struct Rounding {
  u32 width;
  Notes* notes;
  Layouts of_queries, of_keys = of_queries;
  float* kv_sums = nullptr;
  int exponent = int(notes->guessed);
  float largest = 0.f;

  static DEVICE constexpr bool takes(int part) { return FP8_PARTS >> part & 1; }
  DEVICE const Layouts& layouts(int part) const { return part && !PACKED ? of_keys : of_queries; }
  DEVICE u32 first_column(int part, u32 head) const { return part * width + head * HEAD_SIZE; }

  // For the last launch. Writes the scale, and returns whether the guess was right.
  DEVICE bool settles(float* scale) {
    const int guessed = exponent;
    exponent = settle<Format>(guessed, notes->largest);
    if (blockIdx.x + threadIdx.x == 0) *scale = scale_for(exponent, notes->largest);
    return exponent == guessed;
  }

  // Magnitudes, a NaN too, are in the order of their bits, so the maximum is the same in every run.
  DEVICE void note_largest() const {
    const int bits = warp_max(__float_as_uint(fabsf(largest)));
    if (lane_index() == 0) atomicMax(reinterpret_cast<int*>(&notes->largest), bits);
  }

  // A lane's four bytes of one step of a row.
  DEVICE u32 round(const Rounded& strip, int row, int step) {
    float values[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      values[i] = unpack<T>(strip.words[row][2 * step + i / 2], i % 2);
      largest = max_or_nan(largest, fabsf(values[i]));
      values[i] *= power_of_two(-exponent);
    }
    return Format::round(values[0], values[1], values[2], values[3]);
  }

  DEVICE void store_kv_sums(int part, u32 head, const Rounded& strip, int first_row) const {
    if (PACKED || !part || !kv_sums || first_row >= of_keys.rows) return;
    strip.store_column_sums(kv_sums + i64(first_row / STRIP) * 2 * width + first_column(part - 1, head));
  }
};
