// y = softmax(x) over rows of `keys`, without padded keys and, if `queries` is not 0, without future
// ones. LANES lanes hold a row in registers, ITEMS chunks each; one entry serves rows of up to MOST.
// Rows of more than 1,024 keys take a warp each and are read twice.
#include <common/common.cuh>

// In fp32 a chunk's halves lie LANES vectors apart, so that each access of a row's lanes is contiguous.
constexpr bool SPLIT = WHOLE && sizeof(T) == 4;

template <int LANES>
struct Row {
  i64 index;
  int keys;
  i64 start;

  // A row past the end has no keys, but still takes part in the shuffles.
  DEVICE Row(i64 rows, i64 all_keys)
      : index(i64(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES),
        keys(index < rows ? all_keys : 0),
        start(index * keys) {}

  DEVICE int column(int item, int half = 0) const {
    const int lane = threadIdx.x % LANES;
    return (SPLIT ? (2 * item + half) * LANES + lane : 2 * (item * LANES + lane) + half) * (CHUNK / 2);
  }

  DEVICE Packed<T> read(const T* matrix, int item) const {
    if constexpr (!SPLIT) return load<WHOLE>(matrix + start, column(item), keys);
    Packed<T> packed = {};
    UNROLL for (int half = 0; half < Packed<T>::WORDS; ++half) {
      const int first = column(item, half);
      if (first < keys) packed.words[half] = *reinterpret_cast<const uint4*>(matrix + start + first);
    }
    return packed;
  }

  DEVICE void write(T* matrix, int item, const Chunk& chunk) const {
    if constexpr (!SPLIT) return store<WHOLE>(matrix + start, column(item), keys, chunk);
    const Packed<T> packed = narrow<T>(chunk);
    UNROLL for (int half = 0; half < Packed<T>::WORDS; ++half) {
      const int first = column(item, half);
      if (first < keys) store_vector(reinterpret_cast<uint4*>(matrix + start + first), packed.words[half]);
    }
  }
};

struct Mask {
  const unsigned char* padding;
  int visible;

  DEVICE Mask(const unsigned char* all_padding, i64 row, int keys, i64 batch_rows, i64 queries)
      : padding(all_padding ? all_padding + row / batch_rows * keys : nullptr), visible(keys) {
    if (queries && row % queries < keys) visible = row % queries + 1;
  }

  // One byte an element, non-zero where it is hidden.
  template <int LANES>
  DEVICE u64 hidden(const Row<LANES>& row, int item) const {
    if constexpr (!SPLIT) return hidden_from<u64>(row.column(item));
    return hidden_from<u32>(row.column(item, 0)) | u64(hidden_from<u32>(row.column(item, 1))) << 32;
  }

  template <class Bytes>
  DEVICE Bytes hidden_from(int column) const {
    constexpr int COUNT = sizeof(Bytes);
    constexpr Bytes ALL = ~Bytes(0);
    Bytes bytes = column >= visible ? ALL : column + COUNT > visible ? ALL << 8 * (visible - column) : 0;
    if constexpr (WHOLE) {
      bytes |= padding && column < visible ? *reinterpret_cast<const Bytes*>(padding + column) : 0;
    } else if (padding) {
      UNROLL for (int i = 0; i < COUNT; ++i) {
        if (column + i < visible) bytes |= Bytes(padding[column + i]) << 8 * i;
      }
    }
    return bytes;
  }
};

// Widens a chunk, with minus infinity where it is hidden, and raises `largest` to its maximum.
DEVICE Chunk masked(const Packed<T>& packed, u64 hidden, float& largest) {
  Chunk chunk = packed.widen();
  const u32 halves[2] = {u32(hidden), u32(hidden >> 32)};
  if (hidden) {
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      if (halves[i / 4] & 0xffu << 8 * (i % 4)) chunk[i] = minus_infinity();
    }
  }
  UNROLL for (int i = 0; i < CHUNK; ++i) largest = fmaxf(largest, chunk[i]);
  return chunk;
}

DEVICE float exponentiate(Chunk& chunk, float largest) {
  float sum = 0.f;
  UNROLL for (int i = 0; i < CHUNK; ++i) sum += chunk[i] = fast_exp2((chunk[i] - largest) * LOG2_E);
  return sum;
}

DEVICE Chunk normalized(Chunk chunk, float sum) {
  const float scale = sum == 0.f ? 0.f : fast_reciprocal(sum);
  UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] *= scale;
  return chunk;
}

template <int MOST, int LANES, int ITEMS = (MOST - 1) / (LANES * CHUNK) + 1>
DEVICE void forward(const T* x, const unsigned char* padding, T* y, i64 rows, i64 keys, i64 batch_rows, i64 queries) {
  const Row<LANES> row(rows, keys);
  Packed<T> loaded[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = row.read(x, item);
  const Mask mask(padding, row.index, row.keys, batch_rows, queries);
  u64 hidden[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) hidden[item] = mask.hidden(row, item);
  Chunk values[ITEMS];
  float largest = LOWEST, sum = 0.f;
  UNROLL for (int item = 0; item < ITEMS; ++item) values[item] = masked(loaded[item], hidden[item], largest);
  largest = warp_reduce<LANES>(largest, Max());
  UNROLL for (int item = 0; item < ITEMS; ++item) sum += exponentiate(values[item], largest);
  sum = warp_reduce<LANES>(sum, Sum());
  UNROLL for (int item = 0; item < ITEMS; ++item) row.write(y, item, normalized(values[item], sum));
}

DEVICE float dot(const Chunk& a, const Chunk& b) {
  float sum = 0.f;
  UNROLL for (int i = 0; i < CHUNK; ++i) sum += a[i] * b[i];
  return sum;
}

DEVICE Chunk input_gradient(Chunk d_y, const Chunk& y, float mean) {
  UNROLL for (int i = 0; i < CHUNK; ++i) d_y[i] = y[i] * (d_y[i] - mean);
  return d_y;
}

template <int MOST, int LANES, int ITEMS = (MOST - 1) / (LANES * CHUNK) + 1>
DEVICE void backward(const T* d_y, const T* y, T* d_x, i64 rows, i64 keys) {
  const Row<LANES> row(rows, keys);
  Packed<T> upstream[ITEMS], outputs[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) upstream[item] = row.read(d_y, item), outputs[item] = row.read(y, item);
  float mean = 0.f;
  UNROLL for (int item = 0; item < ITEMS; ++item) mean += dot(upstream[item].widen(), outputs[item].widen());
  mean = warp_reduce<LANES>(mean, Sum());
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    row.write(d_x, item, input_gradient(upstream[item].widen(), outputs[item].widen(), mean));
  }
}

#define SIZE_CLASS(MOST, LANES_16, LANES_32)                                                                       \
  constexpr int LANES_FOR_##MOST = sizeof(T) == 2 ? LANES_16 : LANES_32;                                           \
  KERNEL(THREADS) softmax_forward_##MOST(const T* x, const unsigned char* padding, T* y, i64 rows, i64 keys,       \
                                         i64 batch_rows, i64 queries) {                                            \
    forward<MOST, LANES_FOR_##MOST>(x, padding, y, rows, keys, batch_rows, queries);                               \
  }                                                                                                                \
  KERNEL(THREADS) softmax_backward_##MOST(const T* d_y, const T* y, T* d_x, i64 rows, i64 keys) {                  \
    backward<MOST, LANES_FOR_##MOST>(d_y, y, d_x, rows, keys);                                                     \
  }

SIZE_CLASS(32, 2, 4)
SIZE_CLASS(64, 4, 8)
SIZE_CLASS(96, 4, 8)
SIZE_CLASS(128, 16, 16)
SIZE_CLASS(192, 8, 32)
SIZE_CLASS(256, 16, 32)
SIZE_CLASS(320, 32, 16)
SIZE_CLASS(512, 16, 32)
SIZE_CLASS(768, 32, 32)
SIZE_CLASS(1024, 32, 32)

KERNEL(THREADS) softmax_forward_long(const T* x, const unsigned char* padding, T* y, i64 rows, i64 keys, i64 batch_rows,
                                     i64 queries) {
  const Row<WARP> row(rows, keys);
  const Mask mask(padding, row.index, row.keys, batch_rows, queries);
  float largest = LOWEST, sum = 0.f;
  for (int item = 0; row.column(item) < row.keys; ++item) {
    const float before = largest;
    Chunk chunk = masked(row.read(x, item), mask.hidden(row, item), largest);
    sum = sum * fast_exp2((before - largest) * LOG2_E) + exponentiate(chunk, largest);
  }
  float top = warp_reduce(largest, Max());
  sum = warp_reduce(sum * fast_exp2((largest - top) * LOG2_E), Sum());
  for (int item = 0; row.column(item) < row.keys; ++item) {
    Chunk chunk = masked(row.read(x, item), mask.hidden(row, item), top);
    exponentiate(chunk, top);
    row.write(y, item, normalized(chunk, sum));
  }
}

KERNEL(THREADS) softmax_backward_long(const T* d_y, const T* y, T* d_x, i64 rows, i64 keys) {
  const Row<WARP> row(rows, keys);
  float mean = 0.f;
  for (int item = 0; row.column(item) < row.keys; ++item) mean += dot(row.read(d_y, item).widen(), row.read(y, item).widen());
  mean = warp_reduce(mean, Sum());
  for (int item = 0; row.column(item) < row.keys; ++item) {
    row.write(d_x, item, input_gradient(row.read(d_y, item).widen(), row.read(y, item).widen(), mean));
  }
}
