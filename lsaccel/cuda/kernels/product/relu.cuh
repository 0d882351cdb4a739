// What the products with a ReLU in them share, in 16 bits and in FP8. The result is [rows, WIDTH].
//
// A block keeps to the strip blockIdx.y of the columns, and walks down it. The bitmask `passed` is [rows, strips, 4]:
// for each lane's share of a row, a bit for each element, set where the gradient passes.
#pragma once

#include <common/random.cuh>
#include <product/pipeline.cuh>

constexpr int STRIPS = WIDTH / TILE_WIDTH;
static_assert(WIDTH % TILE_WIDTH == 0);

DEVICE int first_column() { return blockIdx.y * TILE_WIDTH; }

// Both blocks of a pair go on for as long as the upper one has rows.
template <class Visit>
DEVICE void for_each_tile(int rows, Visit visit) {
  for (int tile = blockIdx.x; tile / 2 * 2 * TILE_HEIGHT < rows; tile += gridDim.x) visit(tile * TILE_HEIGHT);
}

// A bit for each of a lane's elements. Word 2 * row + i has those of the row's i-th half, and two neighbours have
// the same place in its low and its high 16 bits.
struct Bits {
  static constexpr int CHUNKS_IN_WORD = 16;
  u32 words[4];

  DEVICE u32& word(int row, int chunk) { return words[2 * row + chunk / CHUNKS_IN_WORD]; }
  static DEVICE u32 bit(int chunk, int neighbour) { return 1u << (chunk % CHUNKS_IN_WORD + 16 * neighbour); }
  DEVICE bool has(int row, int chunk, int neighbour) { return word(row, chunk) & bit(chunk, neighbour); }

  static DEVICE i64 place_of(int row) { return (i64(row) * STRIPS + blockIdx.y) * 4 + lane_index() % 4; }

  static DEVICE Bits load(const uint2* passed, int first_row, int rows) {
    Bits bits;
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = first_row + TileShare::row_in_tile(i);
      const uint2 words = row < rows ? passed[place_of(row)] : uint2{};
      bits.words[2 * i] = words.x, bits.words[2 * i + 1] = words.y;
    }
    return bits;
  }

  DEVICE void store(uint2* passed, int first_row, int rows) const {
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = first_row + TileShare::row_in_tile(i);
      if (row < rows) passed[place_of(row)] = make_uint2(words[2 * i], words[2 * i + 1]);
    }
  }
};

// Dropout's mask for a tile, as the `Bits` of its lanes. The spare warps draw it while the others multiply.
struct TileMask {
  uint4 dropped[TILE_HEIGHT][2];  // for each half of a row, a word for each of the four lanes that share it
  PhaseBarrier drawn, taken;

  DEVICE void initialize() { drawn.initialize(ASSISTANTS), taken.initialize(TILE_WARPS); }

  DEVICE void draw(const Dropout& dropout, u32 turn, int first_row, int assistant) {
    if (!dropout.active) return;
    const u32 limits = min(dropout.threshold, 0xffffu) * 0x10001;  // at a rate of 1, the scale is 0
    taken.wait(turn - 1);
    _Pragma("unroll 1") for (int i = assistant * WARP + lane_index(); i < 2 * TILE_HEIGHT; i += ASSISTANTS * WARP) {
      const int row = i / 2, half = i % 2;
      const i64 first_chunk = (i64(first_row + row) * WIDTH + first_column()) / CHUNK + half * Bits::CHUNKS_IN_WORD;
      u32 words[4] = {};
      _Pragma("unroll 4") for (int chunk = Bits::CHUNKS_IN_WORD - 1; chunk >= 0; --chunk) {
        const RandomWords random = philox(dropout.seed, dropout.site, first_chunk | chunk);
        UNROLL for (int lane = 0; lane < 4; ++lane) {
          words[lane] = 2 * words[lane] + halves_below(random.words[lane], limits);
        }
      }
      dropped[row][half] = {words[0], words[1], words[2], words[3]};
    }
    drawn.arrive();
  }

  DEVICE Bits take_kept(const Dropout& dropout, u32 turn) {
    Bits kept = {~0u, ~0u, ~0u, ~0u};
    if (!dropout.active) return kept;
    drawn.wait(turn);
    UNROLL for (int i = 0; i < 4; ++i) {
      kept.words[i] = ~reinterpret_cast<const u32*>(&dropped[TileShare::row_in_tile(i / 2)][i % 2])[lane_index() % 4];
    }
    taken.arrive();
    return kept;
  }
};

template <class Outgoing>
struct WithMask : Outgoing {
  TileMask mask;

  DEVICE void initialize() { Outgoing::initialize(), mask.initialize(); }
};

// A number for each of a lane's columns.
struct ByColumn {
  float values[TILE_CHUNKS][2] = {};

  // No zero comes out negative.
  DEVICE void load(const T* vector, float factor) {
    UNROLL for (int chunk = 0; chunk < TILE_CHUNKS; ++chunk) {
      const int column = first_column() + TileShare::column_in_tile(chunk);
      const u32 word = vector ? *reinterpret_cast<const u32*>(vector + column) : 0;
      UNROLL for (int i = 0; i < 2; ++i) values[chunk][i] = fmaf(unpack<T>(word, i), factor, 0.f);
    }
  }

  // partials is [gridDim.x * TILE_WARPS, WIDTH], a row for each warp.
  DEVICE void store_sums(float* partials, float factor) const {
    float* own = partials + i64(blockIdx.x * TILE_WARPS + threadIdx.x / WARP) * WIDTH + first_column();
    UNROLL for (int i = 0; i < 2 * TILE_CHUNKS; ++i) {
      float sum = values[i / 2][i % 2];
      UNROLL for (int distance = 4; distance < WARP; distance *= 2) sum += shuffle_xor(sum, distance);
      if (lane_index() < 4) own[TileShare::column_in_tile(i / 2) + i % 2] = sum * factor;
    }
  }
};
