// The thin products of `count` low-rank adapters over one input. For each adapter, with a dropout mask of its own:
//
//   low   = (mask * x) @ down.T      y   += scale * low @ up.T              d_up   = scale * d_y.T @ low
//   d_low = d_y @ up                 d_x += scale * mask * (d_low @ down)   d_down = scale * d_low.T @ (mask * x)
//
// down is [count, RANK, inputs] and up is [count, outputs, RANK], both in fp32; low and d_low are [count, rows, RANK].
// An adapter's y is a band of columns of a wider matrix.
//
// A sum does not care about the order of its terms, so each lane reads whole chunks straight from global memory and
// hands them to the tensor cores as they are. A chunk is also what one call of the dropout generator covers.
#include <common/random.cuh>
#if TENSOR_CORES
#include <common/tensor_core.cuh>
#endif

constexpr int DEPTH = 4 * CHUNK;  // of one `multiply`
constexpr bool WHOLE_RANK = RANK % CHUNK == 0;
constexpr i64 SITES_PER_ADAPTER = i64(1) << 36;

DEVICE int warp_index() { return threadIdx.x / WARP; }
DEVICE int lane_line() { return threadIdx.x % WARP / 4; }
DEVICE int lane_part() { return threadIdx.x % 4; }

// c [16, 8] += a [16, DEPTH] times the transpose of b [8, DEPTH]. A lane has chunk `lane_part` of three lines: of a's
// lines `lane_line` and eight below, and of b's line `lane_line`. c is laid out as in `multiply_add`.
DEVICE void multiply(float (&c)[4], const Chunk& top, const Chunk& bottom, const Chunk& b) {
#if TENSOR_CORES
  UNROLL for (int i = 0; i < CHUNK; i += 4) {
    const Fragment a = {{pack<T>(top[i], top[i + 1]), pack<T>(bottom[i], bottom[i + 1]),
                         pack<T>(top[i + 2], top[i + 3]), pack<T>(bottom[i + 2], bottom[i + 3])}};
    multiply_add<T>(c, a, pack<T>(b[i], b[i + 1]), pack<T>(b[i + 2], b[i + 3]));
  }
#else
  _Pragma("unroll 1") for (int line = 0; line < 8; ++line) {  // unrolled, it takes several seconds to compile
    float upper = 0.f, lower = 0.f;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      const float factor = shuffle(b[i], 4 * line + lane_part());
      upper += top[i] * factor, lower += bottom[i] * factor;
    }
    upper = warp_reduce<4>(upper, Sum()), lower = warp_reduce<4>(lower, Sum());
    if (line == 2 * lane_part()) c[0] += upper, c[2] += lower;
    if (line == 2 * lane_part() + 1) c[1] += upper, c[3] += lower;
  }
#endif
}

// The chunk at `start` of one of `lines` lines of `length`, which are the matrix's rows or else its columns.
// Whatever lies outside the matrix reads as zero.
template <bool ROWS, bool WHOLE, class E>
DEVICE Chunk read_line(const E* matrix, i64 line, i64 lines, i64 start, i64 length) {
  if constexpr (ROWS) {
    return load<WHOLE>(matrix + line * length, start, line < lines ? length : 0).widen();
  } else {
    Chunk chunk;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      chunk[i] = line < lines && start + i < length ? to_float(matrix[(start + i) * lines + line]) : 0.f;
    }
    return chunk;
  }
}

// One adapter's columns of x, y or their gradients.
template <class E>
struct Band {
  E* start;
  i64 rows, pitch, width;

  DEVICE Packed<T> read(i64 row, i64 column) const {
    return load<WHOLE_BANDS>(start + row * pitch, column, row < rows ? width : 0);
  }
  DEVICE void write(i64 row, i64 column, const Chunk& chunk) const {
    store<WHOLE_BANDS>(start + row * pitch, column, row < rows ? width : 0, chunk);
  }
  DEVICE Chunk dropped(Chunk chunk, const Dropout& dropout, i64 row, i64 column) const {
    dropout.apply(chunk, row * ((width + CHUNK - 1) / CHUNK) + column / CHUNK);
    return chunk;
  }
};

// Makes low or d_low. A block takes 16 rows and up to SHRINK_RANKS ranks of one adapter, and its warps share the sum.
template <bool FORWARD>
DEVICE void shrink(const Band<const T>& band, const float* weights, T* thin, const Dropout& dropout) {
  constexpr int TILES = ((RANK < SHRINK_RANKS ? RANK : SHRINK_RANKS) + 7) / 8, STRIDE = SHRINK_WARPS * DEPTH;
  __shared__ float sums[SHRINK_WARPS][16][8 * TILES];
  const float* weight = weights + blockIdx.y * RANK * band.width;
  const i64 first_row = i64(blockIdx.x) * 16, row = first_row + lane_line();
  const int first_rank = blockIdx.z * SHRINK_RANKS;
  float c[TILES][4] = {};
  for (i64 start = warp_index() * DEPTH; start < band.width; start += 2 * STRIDE) {
    Packed<T> read[2][2];
    Chunk factors[2][TILES];
    UNROLL for (int turn = 0; turn < 2; ++turn) {
      const i64 column = start + turn * STRIDE + lane_part() * CHUNK;
      read[turn][0] = band.read(row, column), read[turn][1] = band.read(row + 8, column);
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int rank = first_rank + 8 * tile + lane_line();
        factors[turn][tile] = read_line<FORWARD, WHOLE_BANDS>(weight, rank, RANK, column, band.width);
      }
    }
    UNROLL for (int turn = 0; turn < 2; ++turn) {
      if (start + turn * STRIDE >= band.width) break;
      const i64 column = start + turn * STRIDE + lane_part() * CHUNK;
      const Chunk top = band.dropped(read[turn][0].widen(), dropout, row, column);
      const Chunk bottom = band.dropped(read[turn][1].widen(), dropout, row + 8, column);
      UNROLL for (int tile = 0; tile < TILES; ++tile) multiply(c[tile], top, bottom, factors[turn][tile]);
    }
  }
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    UNROLL for (int i = 0; i < 4; ++i) {
      sums[warp_index()][lane_line() + i / 2 * 8][8 * tile + 2 * lane_part() + i % 2] = c[tile][i];
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < 16 * 8 * TILES; index += SHRINK_WARPS * WARP) {
    const int line = index / (8 * TILES), rank = index % (8 * TILES);
    float sum = 0.f;
    UNROLL for (int warp = 0; warp < SHRINK_WARPS; ++warp) sum += sums[warp][line][rank];
    if (first_row + line < band.rows && first_rank + rank < RANK) {
      thin[(blockIdx.y * band.rows + first_row + line) * RANK + first_rank + rank] = from_float<T>(sum);
    }
  }
}

KERNEL(SHRINK_WARPS * WARP) shrink_input(const T* x, const float* down, T* low, i64 rows, i64 inputs, const u64* seed,
                                         i64 site, float rate) {
  shrink<true>({x, rows, inputs, inputs}, down, low, Dropout(seed, site + blockIdx.y * SITES_PER_ADAPTER, rate));
}

KERNEL(SHRINK_WARPS * WARP) shrink_gradient(const T* d_y, const float* up, T* d_low, i64 rows, i64 pitch, i64 first,
                                            i64 step, i64 outputs) {
  shrink<false>({d_y + first + blockIdx.y * step, rows, pitch, outputs}, up, d_low, Dropout(nullptr, 0, 0.f));
}

// Adds the terms of adapters `from` to `to` to y or d_x. A warp takes 32 rows of 32 columns. Its four products take
// the columns in an order that leaves each lane with a whole chunk of four rows.
template <bool FORWARD>
DEVICE void expand(const T* thin, const float* weights, const Band<T>& band, i64 from, i64 to, float scale,
                   const u64* seed, i64 site, float rate) {
  const i64 row = i64(blockIdx.x) * 32 + lane_line(), start = (i64(blockIdx.y) * EXPAND_WARPS + warp_index()) * 32;
  if (start >= band.width) return;
  const i64 column = start + lane_part() * CHUNK;
  Chunk totals[4];
  UNROLL for (int line = 0; line < 4; ++line) totals[line] = band.read(row + 8 * line, column).widen();
  for (i64 adapter = from; adapter < to; ++adapter) {
    const T* low = thin + adapter * band.rows * RANK;
    const float* weight = weights + adapter * RANK * band.width;
    float c[2][4][4] = {};
    for (int rank = lane_part() * CHUNK; rank < (RANK + DEPTH - 1) / DEPTH * DEPTH; rank += DEPTH) {
      Chunk lines[4];
      UNROLL for (int line = 0; line < 4; ++line) {
        lines[line] = read_line<true, WHOLE_RANK>(low, row + 8 * line, band.rows, rank, RANK);
      }
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const i64 made = start + lane_line() / 2 * CHUNK + 2 * pair + lane_line() % 2;
        const Chunk factors = read_line<FORWARD, WHOLE_RANK>(weight, made, band.width, rank, RANK);
        multiply(c[0][pair], lines[0], lines[1], factors);
        multiply(c[1][pair], lines[2], lines[3], factors);
      }
    }
    const Dropout dropout(seed, site + adapter * SITES_PER_ADAPTER, rate);
    UNROLL for (int line = 0; line < 4; ++line) {
      Chunk term;
      UNROLL for (int i = 0; i < CHUNK; ++i) term[i] = c[line / 2][i / 2][line % 2 * 2 + i % 2];
      term = band.dropped(term, dropout, row + 8 * line, column);
      UNROLL for (int i = 0; i < CHUNK; ++i) totals[line][i] += scale * term[i];
    }
  }
  UNROLL for (int line = 0; line < 4; ++line) band.write(row + 8 * line, column, totals[line]);
}

KERNEL(EXPAND_WARPS * WARP) expand_output(const T* low, const float* up, T* y, i64 rows, i64 pitch, i64 first, i64 step,
                                          i64 outputs, float scale) {
  const Band<T> band = {y + first + blockIdx.z * step, rows, pitch, outputs};
  expand<true>(low, up, band, blockIdx.z, blockIdx.z + 1, scale, nullptr, 0, 0.f);
}

KERNEL(EXPAND_WARPS * WARP) expand_gradient(const T* d_low, const float* down, T* d_x, i64 rows, i64 inputs, i64 count,
                                            float scale, const u64* seed, i64 site, float rate) {
  expand<false>(d_low, down, {d_x, rows, inputs, inputs}, 0, count, scale, seed, site, rate);
}

constexpr int RANK_TILES = (RANK + 15) / 16;
using TileSums = float[SUM_WARPS][16][64 + 1];

// Makes 16 ranks of 64 columns of d_down or d_up, from PART_ROWS rows, which the block's warps share. A lane reads
// eight rows of one chunk, and each of the eight products takes one column of every lane's.
template <bool DOWN>
DEVICE void sum_rows(const Band<const T>& band, const T* thin, float* gradient, i64 start, bool adds, float scale,
                     const Dropout& dropout, TileSums& sums) {
  const int first_rank = blockIdx.y % RANK_TILES * 16;
  const i64 column = start + lane_line() * CHUNK, begin = i64(blockIdx.z) * PART_ROWS;
  const i64 end = begin + PART_ROWS < band.rows ? begin + PART_ROWS : band.rows;
  float c[CHUNK][4] = {};
  for (i64 first_row = begin + warp_index() * DEPTH; first_row < end; first_row += SUM_WARPS * DEPTH) {
    const i64 row = first_row + lane_part() * CHUNK;
    Packed<T> read[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; ++i) read[i] = band.read(row + i, column);
    const Chunk top = read_line<false, false>(thin, first_rank + lane_line(), RANK, row, end);
    const Chunk bottom = read_line<false, false>(thin, first_rank + lane_line() + 8, RANK, row, end);
    Chunk columns[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      const Chunk values = band.dropped(read[i].widen(), dropout, row + i, column);
      UNROLL for (int j = 0; j < CHUNK; ++j) columns[j][i] = values[j];
    }
    UNROLL for (int j = 0; j < CHUNK; ++j) multiply(c[j], top, bottom, columns[j]);
  }
  UNROLL for (int j = 0; j < CHUNK; ++j) {
    UNROLL for (int i = 0; i < 4; ++i) {
      sums[warp_index()][lane_line() + i / 2 * 8][(2 * lane_part() + i % 2) * CHUNK + j] = c[j][i];
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < 16 * 64; index += SUM_WARPS * WARP) {
    const int line = DOWN ? index / 64 : index % 16, offset = DOWN ? index % 64 : index / 16;
    const i64 rank = first_rank + line, made = start + offset;
    float sum = 0.f;
    UNROLL for (int warp = 0; warp < SUM_WARPS; ++warp) sum += sums[warp][line][offset];
    if (rank < RANK && made < band.width) {
      float& result = gradient[DOWN ? rank * band.width + made : made * RANK + rank];
      result = scale * sum + (adds ? result : 0.f);
    }
  }
}

// The grid is (d_down's and then d_up's tiles of columns, adapters and tiles of ranks, parts). Each part of the rows
// writes gradients of its own, one after another. A null gradient is left out, and `filled` has a bit for each.
KERNEL(SUM_WARPS * WARP) adapter_gradients(const T* x, const T* d_low, const T* d_y, const T* low, float* d_down,
                                           float* d_up, i64 rows, i64 inputs, i64 pitch, i64 first, i64 step,
                                           i64 outputs, i64 filled, float scale, const u64* seed, i64 site,
                                           float rate) {
  __shared__ TileSums sums;
  const i64 adapter = blockIdx.y / RANK_TILES, thin = adapter * rows * RANK;
  const i64 place = (blockIdx.z * (gridDim.y / RANK_TILES) + adapter) * RANK;
  const i64 start = i64(blockIdx.x) * 64, up_start = start - (inputs + 63) / 64 * 64;
  if (up_start < 0 && d_down) {
    const Dropout dropout(seed, site + adapter * SITES_PER_ADAPTER, rate);
    sum_rows<true>({x, rows, inputs, inputs}, d_low + thin, d_down + place * inputs, start, filled & 1, scale, dropout,
                   sums);
  } else if (up_start >= 0 && d_up) {
    sum_rows<false>({d_y + first + adapter * step, rows, pitch, outputs}, low + thin, d_up + place * outputs, up_start,
                    filled & 2, scale, Dropout(nullptr, 0, 0.f), sums);
  }
}

// Adds up the parts of one gradient, in their order. A thread takes one element.
KERNEL(SUM_WARPS * WARP) add_parts(const float* partials, float* gradient, i64 size, i64 parts, i64 filled) {
  const i64 index = i64(blockIdx.x) * SUM_WARPS * WARP + threadIdx.x;
  if (index >= size) return;
  float sum = filled ? gradient[index] : 0.f;
  for (i64 part = 0; part < parts; ++part) sum += partials[part * size + index];
  gradient[index] = sum;
}
