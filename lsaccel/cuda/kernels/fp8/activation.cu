// y = dropout(activation(x + bias)) over [rows, width], and the gradient of x, each written only in FP8, as
// fp8/cast.cuh describes. ReLU's backward pass reads `passed` in place of x and the mask: one bit an element,
// as [pitch / 8, width / 8] words that each hold a thread's square.
#include <common/random.cuh>
#include <fp8/cast.cuh>
#include <rowwise/activations.cuh>

constexpr bool BITMASK = ACTIVATION == RELU;

struct WithActivation : Plain {
  const T* bias;
  Dropout dropout;

  DEVICE Packed<T> bias_at(int column) const { return bias ? load<true>(bias, column, width) : Packed<T>{}; }
};

struct Forward : WithActivation {
  uint2* passed;
  struct Held : Plain::Held { Chunk bias; u32 bits[2] = {}; };

  DEVICE void start(Held& held, int row, int column) const { held.bias = bias_at(column).widen(); }
  DEVICE Chunk value(Held& held, int i, int row, int column) const {
    Chunk chunk = held.x[i].widen();
    UNROLL for (int j = 0; j < CHUNK; ++j) {
      chunk[j] = BITMASK ? max_or_nan(chunk[j] + held.bias[j], 0.f) : activate(chunk[j] + held.bias[j]).value;
    }
    dropout.apply(chunk, chunk_index(row, column));
    UNROLL for (int j = 0; j < CHUNK; ++j) {
      if (BITMASK && chunk[j] > 0.f) held.bits[i / 4] |= 1u << (i % 4 * CHUNK + j);
    }
    return chunk;
  }
  DEVICE void finish_square(Held& held, int row, int next_row, int column) const {
    if (BITMASK) passed[chunk_index(row / SQUARE, column)] = make_uint2(held.bits[0], held.bits[1]);
    held.bits[0] = held.bits[1] = 0;
  }
};

// Its `x` is the gradient of y.
struct Backward : WithActivation {
  const T* input;
  const uint2* passed;
  struct Held : Plain::Held { Packed<T> input[SQUARE], bias; uint2 bits, next_bits; };

  DEVICE uint2 bits_at(int row, int column) const {
    return row < rows && column < width ? passed[chunk_index(row / SQUARE, column)] : uint2{};
  }
  DEVICE void start(Held& held, int row, int column) const {
    if (BITMASK) held.bits = bits_at(row, column);
    if (!BITMASK) held.bias = bias_at(column);
  }
  DEVICE void read(Held& held, int i, int row, int column) const {
    held.x[i] = chunk_of(x, row, column);
    if (BITMASK && i == 0) held.next_bits = bits_at(row, column);
    if (!BITMASK) held.input[i] = chunk_of(input, row, column);
  }
  DEVICE Chunk value(Held& held, int i, int row, int column) const {
    Chunk chunk = held.x[i].widen();
    if constexpr (BITMASK) {
      const u32 bits = i < 4 ? held.bits.x : held.bits.y;
      UNROLL for (int j = 0; j < CHUNK; ++j) chunk[j] *= bits & 1u << (i % 4 * CHUNK + j) ? dropout.scale : 0.f;
    } else {
      const Chunk before = held.input[i].widen(), offset = held.bias.widen();
      UNROLL for (int j = 0; j < CHUNK; ++j) chunk[j] *= activate(before[j] + offset[j]).slope;
      dropout.apply(chunk, chunk_index(row, column));
    }
    return chunk;
  }
  DEVICE void finish_square(Held& held, int row, int next_row, int column) const {
    if (BITMASK) held.bits = held.next_bits;
  }
};

KERNEL(THREADS, RESIDENT) cast_activation(const T* x, const T* bias, uint2* passed, const u64* seed, i64 site,
                                          float rate, CAST_PARAMETERS) {
  const Plain plain = {x, int(rows), int(width), int(width)};
  cast<false>(Forward{{plain, bias, Dropout(seed, site, rate)}, passed}, CAST_ARGUMENTS);
}

KERNEL(THREADS, RESIDENT) cast_activation_gradient(const T* d_y, const T* x, const uint2* passed, const T* bias,
                                                   const u64* seed, i64 site, float rate, CAST_PARAMETERS) {
  const Plain plain = {d_y, int(rows), int(width), int(width)};
  cast<true>(Backward{{plain, bias, Dropout(seed, site, rate)}, x, passed}, CAST_ARGUMENTS);
}
