// y = dropout(activation(a) * b), where x + bias has the two halves (a | b), and the gradient of x. Each is written
// only in FP8, as fp8/cast.cuh describes. A product's range is not its factors', so scales are guessed from results.
#include <common/random.cuh>
#include <fp8/cast.cuh>
#include <rowwise/activations.cuh>

// Its `x` is [rows, 2 * half]. A result's column belongs to the pair of a and b at `pair_of` it.
struct Gated : Plain {
  const T* bias;
  int half;
  Dropout dropout;
  struct Held { Packed<T> a[SQUARE], b[SQUARE], a_bias, b_bias; };

  DEVICE int pair_of(int column) const { return column < half ? column : column - half; }
  DEVICE Packed<T> from(const T* row, int column) const { return load<true>(row, pair_of(column), half); }
  DEVICE i64 mask_index(int row, int column) const { return (i64(row) * half + pair_of(column)) / CHUNK; }

  DEVICE void start(Held& held, int row, int column) const {
    held.a_bias = bias ? from(bias, column) : Packed<T>{};
    held.b_bias = bias ? from(bias + half, column) : Packed<T>{};
  }
  DEVICE void read(Held& held, int i, int row, int column) const {
    if (row >= rows || column >= width) return;
    held.a[i] = from(x + i64(row) * stride, column), held.b[i] = from(x + i64(row) * stride + half, column);
  }
  DEVICE void finish_square(Held& held, int row, int next_row, int column) const {}
};

DEVICE Chunk biased(const Packed<T>& x, const Packed<T>& bias) {
  Chunk chunk = x.widen();
  const Chunk offset = bias.widen();
  UNROLL for (int j = 0; j < CHUNK; ++j) chunk[j] += offset[j];
  return chunk;
}

struct Forward : Gated {
  template <class Format>
  DEVICE int guess_exponent() const { return sampled_exponent<Format>(*this); }

  DEVICE Chunk value(Held& held, int i, int row, int column) const {
    const Chunk a = biased(held.a[i], held.a_bias);
    Chunk chunk = biased(held.b[i], held.b_bias);
    UNROLL for (int j = 0; j < CHUNK; ++j) chunk[j] *= activate(a[j]).value;
    dropout.apply(chunk, mask_index(row, column));
    return chunk;
  }
};

struct Backward : Gated {
  const T* d_y;
  struct Held : Gated::Held { Packed<T> d_y[SQUARE]; };

  template <class Format>
  DEVICE int guess_exponent() const { return sampled_exponent<Format>(*this); }

  DEVICE void read(Held& held, int i, int row, int column) const {
    Gated::read(held, i, row, column);
    if (row < rows && column < width) held.d_y[i] = from(d_y + i64(row) * half, column);
  }
  DEVICE Chunk value(Held& held, int i, int row, int column) const {
    const Chunk a = biased(held.a[i], held.a_bias), b = biased(held.b[i], held.b_bias);
    Chunk chunk = held.d_y[i].widen();
    dropout.apply(chunk, mask_index(row, column));
    UNROLL for (int j = 0; j < CHUNK; ++j) {
      const auto [value, slope] = activate(a[j]);
      chunk[j] *= column < half ? slope * b[j] : value;
    }
    return chunk;
  }
};

// What a thread holds leaves room for only one block on a multiprocessor.
KERNEL(THREADS, 1) cast_gated(const T* x, const T* bias, const u64* seed, i64 site, float rate, CAST_PARAMETERS) {
  const Plain plain = {x, int(rows), int(width), 2 * int(width)};
  cast<false>(Forward{{plain, bias, int(width), Dropout(seed, site, rate)}}, CAST_ARGUMENTS);
}

KERNEL(THREADS, 1) cast_gated_gradient(const T* x, const T* d_y, const T* bias, const u64* seed, i64 site, float rate,
                                       CAST_PARAMETERS) {
  const Plain plain = {x, int(rows), int(width), int(width)};
  cast<true>(Backward{{plain, bias, int(width) / 2, Dropout(seed, site, rate)}, d_y}, CAST_ARGUMENTS);
}
