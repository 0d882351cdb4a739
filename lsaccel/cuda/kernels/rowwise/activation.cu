// y = dropout(activation(x + bias)) over [rows, WIDTH], on the thread mapping of common/tiles.cuh.
// With GATED, x + bias has two halves (a | b) of WIDTH columns each, and y = dropout(activation(a) * b).
// Plain ReLU's backward pass reads `passed` [rows, CHUNKS], one bit an element, in place of x and the mask.
#include <common/random.cuh>
#include <common/tiles.cuh>
#include <rowwise/activations.cuh>

constexpr bool WHOLE = WIDTH % CHUNK == 0;
constexpr bool BITMASK = ACTIVATION == RELU && !GATED;
constexpr int HALVES = GATED ? 2 : 1, LAST = HALVES - 1;
constexpr int CHUNKS = (WIDTH + CHUNK - 1) / CHUNK;
constexpr int BACKWARD_ROWS = !WHOLE ? 1 : (BITMASK ? 8 : GATED ? 4 : sizeof(T)) / sizeof(T);

DEVICE Chunk load_bias(const T* bias, int half, i64 column) {
  return bias ? load<WHOLE>(bias + half * WIDTH, column, WIDTH).widen() : Chunk{};
}

DEVICE void load_halves(Packed<T> (&halves)[HALVES], const T* x, i64 row, i64 column) {
  UNROLL for (int half = 0; half < HALVES; ++half) {
    halves[half] = load<WHOLE>(x + (row * HALVES + half) * WIDTH, column, WIDTH);
  }
}

KERNEL(TILE_THREADS) activation_forward(const T* x, const T* bias, T* y, unsigned char* passed, i64 rows,
                                        const u64* seed, i64 site, float rate) {
  const Tile tile;
  if (tile.column >= WIDTH) return;
  const Dropout dropout(seed, site, rate);
  Chunk offsets[HALVES];
  UNROLL for (int half = 0; half < HALVES; ++half) offsets[half] = load_bias(bias, half, tile.column);
  for (i64 first = tile.first_row; first < rows; first += FORWARD_ROWS * tile.row_stride) {
    Packed<T> loaded[FORWARD_ROWS][HALVES];
    UNROLL for (int item = 0; item < FORWARD_ROWS; ++item) {
      const i64 row = first + item * tile.row_stride;
      if (row < rows) load_halves(loaded[item], x, row, tile.column);
    }
    UNROLL for (int item = 0; item < FORWARD_ROWS; ++item) {
      const i64 row = first + item * tile.row_stride, chunk_index = row * CHUNKS + tile.column / CHUNK;
      if (row >= rows) break;
      Chunk chunk = loaded[item][0].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] = activate(chunk[i] + offsets[0][i]).value;
      if constexpr (GATED) {
        const Chunk factor = loaded[item][LAST].widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] *= factor[i] + offsets[LAST][i];
      }
      dropout.apply(chunk, chunk_index);
      store<WHOLE>(y + row * WIDTH, tile.column, WIDTH, chunk);
      if constexpr (BITMASK) {
        u32 bits = 0;
        UNROLL for (int i = 0; i < CHUNK; ++i) bits |= chunk[i] > 0.f ? 1u << i : 0u;
        passed[chunk_index] = bits;
      }
    }
  }
}

KERNEL(TILE_THREADS, GATED ? 2 : 4)
activation_backward(const T* d_y, const T* x, const unsigned char* passed, const T* bias, T* d_x, float* partials,
                    i64 rows, const u64* seed, i64 site, float rate) {
  const Tile tile;
  const Dropout dropout(seed, site, rate);
  Chunk offsets[HALVES], sums[HALVES] = {};
  UNROLL for (int half = 0; half < HALVES; ++half) offsets[half] = load_bias(bias, half, tile.column);
  for (i64 first = tile.first_row; first < rows && tile.column < WIDTH; first += BACKWARD_ROWS * tile.row_stride) {
    Packed<T> upstream[BACKWARD_ROWS], inputs[BACKWARD_ROWS][HALVES];
    u32 bits[BACKWARD_ROWS];
    UNROLL for (int item = 0; item < BACKWARD_ROWS; ++item) {
      const i64 row = first + item * tile.row_stride;
      if (row < rows) {
        upstream[item] = load<WHOLE>(d_y + row * WIDTH, tile.column, WIDTH);
        if constexpr (BITMASK) bits[item] = passed[row * CHUNKS + tile.column / CHUNK];
        if constexpr (!BITMASK) load_halves(inputs[item], x, row, tile.column);
      }
    }
    UNROLL for (int item = 0; item < BACKWARD_ROWS; ++item) {
      const i64 row = first + item * tile.row_stride;
      if (row >= rows) break;
      Chunk gradients[HALVES] = {upstream[item].widen()};
      Chunk& chunk = gradients[0];
      if constexpr (BITMASK) {
        UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] *= bits[item] >> i & 1 ? dropout.scale : 0.f;
      } else if constexpr (GATED) {
        const Chunk input = inputs[item][0].widen(), factor = inputs[item][LAST].widen();
        dropout.apply(chunk, row * CHUNKS + tile.column / CHUNK);
        UNROLL for (int i = 0; i < CHUNK; ++i) {
          const Activated activated = activate(input[i] + offsets[0][i]);
          gradients[LAST][i] = chunk[i] * activated.value;
          chunk[i] *= activated.slope * (factor[i] + offsets[LAST][i]);
        }
      } else {
        const Chunk input = inputs[item][0].widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] *= activate(input[i] + offsets[0][i]).slope;
        dropout.apply(chunk, row * CHUNKS + tile.column / CHUNK);
      }
      UNROLL for (int half = 0; half < HALVES; ++half) {
        store<WHOLE>(d_x + (row * HALVES + half) * WIDTH, tile.column, WIDTH, gradients[half]);
        UNROLL for (int i = 0; i < CHUNK; ++i) sums[half][i] += gradients[half][i];
      }
    }
  }
  UNROLL for (int half = 0; half < HALVES; ++half) {
    if (half) __syncthreads();
    tile.write_partials(sums[half], partials + half * WIDTH, WIDTH, HALVES);
  }
}
