// Writes the two factors of a product in FP8: a matrix [rows, width] that a Source computes, and a weight.
// The next product's weight may come along. bytes = round(value / scale), with one scale for each factor.
//
// A cast is two launches of one kernel. The first guesses the scale from a sample, casts, and notes each block's
// largest magnitude. The second compares the guess with the true maximum, and casts again if it did not fit.
//
// A thread holds a square of 8 x 8 elements, which it transposes in registers. A warp covers 32 rows of 64 columns,
// so that it writes whole sectors in both layouts, and a block a tile of 128 x 128. A unit of work is every `down`th
// tile of one strip of columns.
#pragma once

#include <fp8/scales.cuh>

constexpr int THREADS = 256, RESIDENT = 2, TILE = 128, SQUARE = CHUNK;
constexpr int FACTORS = 3;  // the matrix and two weights

// From 32 chunks along the diagonal. Every warp reads the same ones, and so needs no barrier.
template <class Format, class Source>
DEVICE int sampled_exponent(const Source& source) {
  const int lane = threadIdx.x % WARP;
  const int row = i64(lane) * source.rows / WARP, column = lane * (source.width / CHUNK) / WARP * CHUNK;
  typename Source::Held held;
  source.read(held, 0, row, column);
  source.start(held, row, column);
  return exponent_for(warp_reduce(largest_of(source.value(held, 0, row, column), 0.f), MaxOrNan()), Format::GUESSED);
}

// The Source that reads `x` as it is. The others start from it. A thread keeps a `Held` while it walks down its strip.
struct Plain {
  const T* x;
  int rows, width, stride;  // `stride` is from one row of x to the next
  struct Held { Packed<T> x[SQUARE]; };

  DEVICE Packed<T> chunk_of(const T* matrix, int row, int column) const {
    return load<true>(matrix + i64(row) * stride, column, row < rows ? width : 0);
  }
  DEVICE i64 chunk_index(int row, int column) const { return i64(row) * (width / CHUNK) + column / CHUNK; }
  template <class Format>
  DEVICE int guess_exponent() const { return sampled_exponent<Format>(*this); }
  DEVICE void start(Held& held, int row, int column) const {}
  DEVICE void read(Held& held, int i, int row, int column) const { held.x[i] = chunk_of(x, row, column); }
  DEVICE Chunk value(Held& held, int i, int row, int column) const { return held.x[i].widen(); }
  DEVICE void finish_square(Held& held, int row, int next_row, int column) const {}
};

// Where a factor goes. A null pointer leaves its part out.
struct Target {
  u8* by_rows;      // [rows, width]
  u8* by_columns;   // [width, pitch], with zeros after `rows`
  float* partials;  // [down, width]: column sums, for a bias's gradient
  float* notes;     // the guessed exponent, then each unit's largest magnitude
  float* scale;     // null in the first launch
  int pitch, down;
};

DEVICE void transpose_bytes(u32& a, u32& b, u32& c, u32& d) {
  const u32 ab_low = pick_bytes(a, b, 0x5140), ab_high = pick_bytes(a, b, 0x7362);
  const u32 cd_low = pick_bytes(c, d, 0x5140), cd_high = pick_bytes(c, d, 0x7362);
  a = pick_bytes(ab_low, cd_low, 0x5410), b = pick_bytes(ab_low, cd_low, 0x7632);
  c = pick_bytes(ab_high, cd_high, 0x5410), d = pick_bytes(ab_high, cd_high, 0x7632);
}

DEVICE void store_bytes(u8* matrix, int row, int column, int width, u32 low, u32 high) {
  *reinterpret_cast<uint2*>(matrix + i64(row) * width + column) = make_uint2(low, high);
}

DEVICE void write_column_sums(Chunk& sums, float* partials, int first_column, int width) {
  __shared__ float by_warp[TILE / WARP][TILE];
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  UNROLL for (int i = 0; i < CHUNK; ++i) {
    sums[i] += shuffle_xor(sums[i], 8);
    sums[i] += shuffle_xor(sums[i], 16);
    if (lane < 8) by_warp[warp / 2][(warp % 2 * 8 + lane) * CHUNK + i] = sums[i];
  }
  __syncthreads();
  if (const int own = threadIdx.x; own < TILE && first_column + own < width) {
    partials[first_column + own] = by_warp[0][own] + by_warp[1][own] + by_warp[2][own] + by_warp[3][own];
  }
}

// Returns the largest magnitude that the thread met. The first launch also sets `exponent`, to its guess.
template <class Format, bool SUMS, class Source>
DEVICE float cast_unit(const Source& source, const Target& target, int unit, int& exponent) {
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, across = (source.width + TILE - 1) / TILE;
  const int strip = unit % across * TILE, column = strip + (warp % 2 * 8 + lane % 8) * CHUNK;
  const int first_row = unit / across * TILE + (warp / 2 * 4 + lane / 8) * SQUARE, step = target.down * TILE;
  typename Source::Held held;
  UNROLL for (int i = 0; i < SQUARE; ++i) source.read(held, i, first_row + i, column);
  source.start(held, first_row, column);
  if (!target.scale) exponent = source.template guess_exponent<Format>();
  const float factor = power_of_two(-exponent);
  float largest = 0.f;
  Chunk sums = {};
  for (int row = first_row; row < target.pitch && column < source.width; row += step) {
    u32 words[2][SQUARE] = {};
    UNROLL for (int i = 0; i < SQUARE; ++i) {
      if (row + i >= source.rows) continue;
      Chunk chunk = source.value(held, i, row + i, column);
      source.read(held, i, row + i + step, column);  // in flight while the other rows are cast
      largest = largest_of(chunk, largest);
      UNROLL for (int j = 0; j < CHUNK; ++j) {
        if (SUMS) sums[j] += chunk[j];
        chunk[j] *= factor;
      }
      words[0][i] = Format::round(chunk[0], chunk[1], chunk[2], chunk[3]);
      words[1][i] = Format::round(chunk[4], chunk[5], chunk[6], chunk[7]);
      if (target.by_rows) store_bytes(target.by_rows, row + i, column, source.width, words[0][i], words[1][i]);
    }
    source.finish_square(held, row, row + step, column);
    if (!target.by_columns) continue;
    UNROLL for (int half = 0; half < 2; ++half) {
      u32(&w)[SQUARE] = words[half];
      transpose_bytes(w[0], w[1], w[2], w[3]), transpose_bytes(w[4], w[5], w[6], w[7]);
      UNROLL for (int j = 0; j < 4; ++j) {
        store_bytes(target.by_columns, column + 4 * half + j, row, target.pitch, w[j], w[4 + j]);
      }
    }
  }
  if (SUMS && target.partials) {
    write_column_sums(sums, target.partials + i64(unit / across) * source.width, strip, source.width);
  }
  return largest;
}

DEVICE int units_of(const Plain& source, const Target& target) {
  return (source.width + TILE - 1) / TILE * target.down;
}

// What the first launch left for each factor: its guess, and this thread's share of the maximum.
DEVICE void read_notes(const float* notes, const int (&units)[FACTORS], int (&guessed)[FACTORS],
                       float (&largest)[FACTORS]) {
  const float* own[FACTORS] = {notes, notes + 1 + units[0], notes + 2 + units[0] + units[1]};
  // The loads are in flight together, and a second round is rare.
  for (int unit = threadIdx.x; unit < max(max(units[0], units[1]), max(units[2], THREADS)); unit += THREADS) {
    UNROLL for (int i = 0; i < FACTORS; ++i) {
      guessed[i] = int(units[i] ? own[i][0] : 0.f);
      largest[i] = max_or_nan(largest[i], unit < units[i] ? own[i][1 + unit] : 0.f);
    }
  }
}

// One factor's share of either launch. `guessed` and `largest` count only in the second.
template <class Format, bool SUMS, class Source>
DEVICE void cast_factor(const Source& source, const Target& target, int block, int guessed, float largest) {
  const int units = units_of(source, target);
  int exponent = settle<Format>(guessed, largest);
  if (target.scale && block == 0 && threadIdx.x == 0) *target.scale = scale_for(exponent, largest);
  if ((target.scale && exponent == guessed) || block < 0 || block >= units) return;
  float met[1];
  for (int unit = block; unit < units; unit += gridDim.x) {
    met[0] = cast_unit<Format, SUMS>(source, target, unit, exponent);
  }
  if (target.scale) return;
  __shared__ float scratch[THREADS / WARP];
  group_reduce<THREADS>(met, MaxOrNan(), scratch);
  if (threadIdx.x == 0) target.notes[1 + block] = met[0];
  if (threadIdx.x == 0 && block == 0) target.notes[0] = exponent;
}

// What follows a Source's own arguments in every kernel. An absent weight has no inputs.
#define WEIGHT_PARAMETERS(w) const T *w, u8 *w##_bytes, float *w##_scale, i64 w##_outputs, i64 w##_inputs, i64 w##_down
#define WEIGHT_ARGUMENTS(w) w, w##_bytes, w##_scale, w##_outputs, w##_inputs, w##_down
#define CAST_PARAMETERS                                                                                               \
  u8 *by_rows, u8 *by_columns, float *partials, float *notes, float *scale, i64 rows, i64 width, i64 pitch, i64 down, \
      WEIGHT_PARAMETERS(weight), WEIGHT_PARAMETERS(next)
#define CAST_ARGUMENTS                                                                             \
  by_rows, by_columns, partials, notes, scale, rows, width, pitch, down, WEIGHT_ARGUMENTS(weight), \
      WEIGHT_ARGUMENTS(next)

template <bool TRANSPOSED>
struct Weight {
  Plain source;
  Target target;

  DEVICE Weight(WEIGHT_PARAMETERS(w), float* notes)
      : source{w, int(w_outputs), int(w_inputs), int(w_inputs)},
        target{TRANSPOSED ? nullptr : w_bytes, TRANSPOSED ? w_bytes : nullptr, nullptr, notes, w_scale,
               int(w_outputs), int(w_down)} {}
};

// An input is written in E4M3 beside the weights, and a gradient in E5M2 beside their transposes.
template <bool GRADIENT, class Source>
DEVICE void cast(const Source& source, CAST_PARAMETERS) {
  const Target target = {by_rows, by_columns, partials, notes, scale, int(pitch), int(down)};
  const int units = units_of(source, target), block = blockIdx.x;
  const Weight<GRADIENT> first(WEIGHT_ARGUMENTS(weight), notes + 1 + units);
  const int first_units = units_of(first.source, first.target);
  const Weight<GRADIENT> second(WEIGHT_ARGUMENTS(next), first.target.notes + 1 + first_units);
  int guessed[FACTORS] = {};
  float largest[FACTORS] = {};
  if (scale) {
    __shared__ float scratch[FACTORS * THREADS / WARP];
    read_notes(notes, {units, first_units, units_of(second.source, second.target)}, guessed, largest);
    group_reduce<THREADS>(largest, MaxOrNan(), scratch);
  }
  if constexpr (GRADIENT) {
    cast_factor<E5M2, true>(source, target, block, guessed[0], largest[0]);
  } else {
    cast_factor<E4M3, false>(source, target, block, guessed[0], largest[0]);
  }
  cast_factor<E4M3, false>(first.source, first.target, scale ? block : block - units, guessed[1], largest[1]);
  const int second_block = scale ? block : block - units - first_units;
  cast_factor<E4M3, false>(second.source, second.target, second_block, guessed[2], largest[2]);
}
