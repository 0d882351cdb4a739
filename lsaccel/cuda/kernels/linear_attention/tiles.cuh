// The vocabulary of gated linear attention. Rows are cut into chunks of TILE, wherever sentences begin, and
// a head's keys and values into tiles of TILE columns, so that every product is of two square tiles in shared
// memory. A warp owns 16 * STRIPS rows and half the columns of a product.
#pragma once

#include <common/common.cuh>
#if __CUDA_ARCH__ >= 800
#include <common/tensor_core.cuh>
#endif

constexpr int THREADS = 4 * TILE / STRIPS;
constexpr int PITCH = TILE + CHUNK;  // so that any eight consecutive rows lie in different banks
constexpr int AREA = TILE * PITCH;
constexpr int VECTOR = 16 / sizeof(T);
constexpr int KEY_TILES = (KEY_SIZE + TILE - 1) / TILE, VALUE_TILES = (VALUE_SIZE + TILE - 1) / TILE;
constexpr int PADDED_KEYS = KEY_TILES * TILE, PADDED_VALUES = VALUE_TILES * TILE;
constexpr int PIECES = TILE / 16;           // of eight columns, in a warp's half
constexpr int PAIRS = 2 * STRIPS * PIECES;  // of neighbouring columns, that a thread owns
constexpr u64 ALL_ROWS = ~0ull;

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_row() { return threadIdx.x % THREADS / (2 * WARP) * 16 * STRIPS; }
DEVICE int warp_column() { return threadIdx.x / WARP % 2 * (TILE / 2); }
DEVICE int row_of(int pair) { return warp_row() + pair / (2 * PIECES) * 16 + pair % 2 * 8 + lane_index() / 4; }
DEVICE int column_of(int pair) { return warp_column() + pair / 2 % PIECES * 8 + lane_index() % 4 * 2; }

// A pair's place in a tile, as one number for the thread and a constant, which costs no register for each pair.
DEVICE int place_of(int pair) {
  return (row_of(0) * PITCH + column_of(0)) +
         ((pair / (2 * PIECES) * 16 + pair % 2 * 8) * PITCH + pair / 2 % PIECES * 8);
}

DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DEVICE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
DEVICE float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }

// A thread's part of a tile of floats.
struct Accumulator {
  float values[PAIRS / 2][4] = {};

  DEVICE float2 get(int pair) const { return {values[pair / 2][pair % 2 * 2], values[pair / 2][pair % 2 * 2 + 1]}; }
  DEVICE void set(int pair, float2 to) {
    values[pair / 2][pair % 2 * 2] = to.x, values[pair / 2][pair % 2 * 2 + 1] = to.y;
  }
  DEVICE void add(int pair, float2 more) { set(pair, get(pair) + more); }
};

template <class E>
DEVICE float2 read_two(const E* first) {
  struct alignas(2 * sizeof(E)) Two { E x, y; };
  const Two two = *reinterpret_cast<const Two*>(first);
  return {to_float(two.x), to_float(two.y)};
}

template <class E>
DEVICE float2 read_pair(const E* tile, int pair) { return read_two(tile + place_of(pair)); }

// The same columns in another row.
DEVICE float2 read_pair(const float* tile, int pair, int row) {
  return read_two(tile + row * PITCH + column_of(0) + pair / 2 % PIECES * 8);
}

template <class E>
DEVICE void write_pair(E* tile, int pair, float2 value) {
  reinterpret_cast<Pair<E>*>(tile + place_of(pair))->set(value.x, value.y);
}

template <bool TRANSPOSED>
DEVICE float element(const T* tile, int row, int column) {
  return to_float(TRANSPOSED ? tile[column * PITCH + row] : tile[row * PITCH + column]);
}

// sums += a b, where either tile may be read transposed.
template <bool TRANSPOSE_A, bool TRANSPOSE_B, class E>
DEVICE void multiply(Accumulator& sums, const E* a, const E* b) {
#if __CUDA_ARCH__ >= 800
  const int lane = lane_index();
  if constexpr (sizeof(E) == 2) {
    // What each lane names for `load_matrices`, when the second matrix lies below the first, or beside it.
    const int below = lane % 16 * PITCH + lane / 16 * 8, beside = (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
    UNROLL for (int k = 0; k < TILE; k += 16) {
      Fragment left[STRIPS];
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        const int m = warp_row() + 16 * strip;
        left[strip] = TRANSPOSE_A ? load_matrices_transposed(a + k * PITCH + m + beside)
                                  : load_matrices(a + m * PITCH + k + below);
      }
      UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
        const int n = warp_column() + 8 * piece;
        const Fragment right = TRANSPOSE_B ? load_matrices(b + n * PITCH + k + beside)
                                           : load_matrices_transposed(b + k * PITCH + n + below);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
          multiply_add<E>(sums.values[strip * PIECES + piece], left[strip], right.words[0], right.words[1]);
          multiply_add<E>(sums.values[strip * PIECES + piece + 1], left[strip], right.words[2], right.words[3]);
        }
      }
    }
  } else {
    // A float is the sum of two TF32 numbers, so three products keep its precision.
    const auto split = [](float x, u32& high, u32& low) {
      high = (__float_as_uint(x) + 0x1000u) & 0xffffe000u;
      low = __float_as_uint(x - __uint_as_float(high));
    };
    UNROLL for (int k = lane % 4, step = 0; step < TILE / 8; k += 8, ++step) {
      UNROLL for (int part = 0; part < STRIPS * PIECES; ++part) {
        const int m = row_of(2 * part), n = warp_column() + part % PIECES * 8 + lane / 4;
        Fragment high, low;
        u32 right_high[2], right_low[2];
        UNROLL for (int i = 0; i < 4; ++i) {
          split(element<TRANSPOSE_A>(a, m + i % 2 * 8, k + i / 2 * 4), high.words[i], low.words[i]);
        }
        UNROLL for (int i = 0; i < 2; ++i) split(element<TRANSPOSE_B>(b, k + 4 * i, n), right_high[i], right_low[i]);
        multiply_add_tf32(sums.values[part], low, right_high[0], right_high[1]);
        multiply_add_tf32(sums.values[part], high, right_low[0], right_low[1]);
        multiply_add_tf32(sums.values[part], high, right_high[0], right_high[1]);
      }
    }
  }
#else
  _Pragma("unroll 2") for (int k = 0; k < TILE; ++k) {
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      const int n = column_of(pair);
      const float2 right = {element<TRANSPOSE_B>(b, k, n), element<TRANSPOSE_B>(b, k, n + 1)};
      sums.add(pair, right * element<TRANSPOSE_A>(a, row_of(pair), k));
    }
  }
#endif
}

// A tile of a matrix in global memory. Only the rows in the mask, and the first `width` columns, are touched.
template <class E>
struct Window {
  E* first;
  int stride;
  i64 rows;  // signed, so that a mask of all rows stays one when it is shifted
  int width;

  // The part from a thread's own first element on, so that its other elements are at constant offsets.
  DEVICE Window from(int row, int column) const {
    return {first + (row * stride + column), stride, rows >> row, width - column};
  }
  DEVICE bool holds(int row, int column = 0) const { return (rows >> row & 1) && column < width; }
  DEVICE E* at(int row) const { return first + row * stride; }
};

// A tile of one of the kernels' own matrices, which are padded to whole tiles.
template <class E>
DEVICE Window<E> whole_tile(E* matrix, int stride, int tile_row, int tile_column) {
  return {matrix + (tile_row * stride + tile_column) * TILE, stride, i64(ALL_ROWS), TILE};
}

DEVICE void start_vector_copy(void* to, const void* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  copy_async_or_clear(to, from, wanted);
#else
  *static_cast<uint4*>(to) = wanted ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

// What lies outside the window becomes zero, so that junk in padding reaches no product.
DEVICE void start_copy(T* tile, Window<const T> source) {
  constexpr int ROW_LANES = TILE / VECTOR;
  const int first_row = threadIdx.x / ROW_LANES, column = threadIdx.x % ROW_LANES * VECTOR;
  source = source.from(first_row, column), tile += first_row * PITCH + column;
  UNROLL for (int row = 0; row < TILE; row += THREADS / ROW_LANES) {
    if constexpr (HEADS_ALIGNED) {
      start_vector_copy(tile + row * PITCH, source.at(row), source.holds(row));
    } else {
      for (int i = 0; i < VECTOR; ++i) {
        tile[row * PITCH + i] = source.holds(row, i) ? source.at(row)[i] : from_float<T>(0.f);
      }
    }
  }
}

// Ends a stage of a pipeline: the copies that were started since the last call.
DEVICE void end_stage() {
#if __CUDA_ARCH__ >= 800
  commit_copies();
#endif
}

// The block waits for all but the latest PENDING stages.
template <int PENDING>
DEVICE void wait_for_stage() {
#if __CUDA_ARCH__ >= 800
  wait_for_commits<PENDING>();
#endif
  __syncthreads();
}

// Each warp stores its own part of a tile in shared memory, or with `add` adds it to what the target holds.
DEVICE void store_tile(const T* tile, Window<T> target, bool add = false) {
  constexpr int ROW_LANES = TILE / 2 / VECTOR;
  const int first_row = warp_row() + lane_index() / ROW_LANES;
  const int column = warp_column() + lane_index() % ROW_LANES * VECTOR;
  target = target.from(first_row, column), tile += first_row * PITCH + column;
  sync_warp();
  UNROLL for (int row = 0; row < 16 * STRIPS; row += WARP / ROW_LANES) {
    if (!target.holds(row)) continue;
    const T* from = tile + row * PITCH;
    T* to = target.at(row);
    if constexpr (HEADS_ALIGNED) {
      uint4 vector = *reinterpret_cast<const uint4*>(from);
      if (add) {
        const uint4 old_vector = *reinterpret_cast<const uint4*>(to);
        T fresh[VECTOR], old[VECTOR];
        memcpy(fresh, &vector, 16), memcpy(old, &old_vector, 16);
        UNROLL for (int i = 0; i < VECTOR; ++i) fresh[i] = from_float<T>(to_float(fresh[i]) + to_float(old[i]));
        memcpy(&vector, fresh, 16);
      }
      store_vector(reinterpret_cast<uint4*>(to), vector);
    } else {
      for (int i = 0; i < VECTOR && i < target.width; ++i) {
        to[i] = add ? from_float<T>(to_float(from[i]) + to_float(to[i])) : from[i];
      }
    }
  }
  sync_warp();
}

// The same for a tile in registers, by way of `staging`, whose part for this warp no other warp may be using.
DEVICE void store_tile(const Accumulator& sums, T* staging, Window<T> target, bool add = false) {
  UNROLL for (int pair = 0; pair < PAIRS; ++pair) write_pair(staging, pair, sums.get(pair));
  store_tile(staging, target, add);
}
