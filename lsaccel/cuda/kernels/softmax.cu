// y = softmax(x) over rows of `keys`, without padded keys and, if `queries` is not 0, without future
// ones. LANES lanes hold a row in registers, ITEMS chunks each; one entry serves each size class.
// Rows of more than 1,024 keys take a warp each and are read twice.
#include <common.cuh>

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
  DEVICE int column(int item) const { return (item * LANES + threadIdx.x % LANES) * CHUNK; }
  DEVICE Packed<T> read(const T* matrix, int item) const { return load<WHOLE>(matrix + start, column(item), keys); }
  DEVICE void write(T* matrix, int item, const Chunk& chunk) const { store<WHOLE>(matrix + start, column(item), keys, chunk); }
};

struct Mask {
  const unsigned char* padding;
  int visible;

  DEVICE Mask(const unsigned char* all_padding, i64 row, int keys, i64 batch_rows, i64 queries)
      : padding(all_padding ? all_padding + row / batch_rows * keys : nullptr), visible(keys) {
    if (queries && row % queries < keys) visible = row % queries + 1;
  }

  // One byte an element, non-zero where it is hidden.
  DEVICE u64 hidden(int column) const {
    u64 bytes = column >= visible ? ~0ull : column + CHUNK > visible ? ~0ull << 8 * (visible - column) : 0;
    if constexpr (WHOLE) {
      bytes |= padding && column < visible ? *reinterpret_cast<const u64*>(padding + column) : 0;
    } else if (padding) {
      UNROLL for (int i = 0; i < CHUNK; ++i) {
        if (column + i < visible) bytes |= u64(padding[column + i]) << 8 * i;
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

template <int LANES, int ITEMS>
DEVICE void forward(const T* x, const unsigned char* padding, T* y, i64 rows, i64 keys, i64 batch_rows, i64 queries) {
  const Row<LANES> row(rows, keys);
  Packed<T> loaded[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = row.read(x, item);
  const Mask mask(padding, row.index, row.keys, batch_rows, queries);
  u64 hidden[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) hidden[item] = mask.hidden(row.column(item));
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

template <int LANES, int ITEMS>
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

#define SIZE_CLASS(MOST, LANES)                                                                                    \
  KERNEL(THREADS) softmax_forward_##MOST(const T* x, const unsigned char* padding, T* y, i64 rows, i64 keys,       \
                                         i64 batch_rows, i64 queries) {                                            \
    forward<LANES, MOST / LANES / CHUNK>(x, padding, y, rows, keys, batch_rows, queries);                          \
  }                                                                                                                \
  KERNEL(THREADS) softmax_backward_##MOST(const T* d_y, const T* y, T* d_x, i64 rows, i64 keys) {                  \
    backward<LANES, MOST / LANES / CHUNK>(d_y, y, d_x, rows, keys);                                                \
  }

SIZE_CLASS(32, 2)
SIZE_CLASS(64, 4)
SIZE_CLASS(96, 4)
SIZE_CLASS(128, 8)
SIZE_CLASS(192, 8)
SIZE_CLASS(256, 8)
SIZE_CLASS(320, 8)
SIZE_CLASS(512, 16)
SIZE_CLASS(768, 32)
SIZE_CLASS(1024, 32)

KERNEL(THREADS) softmax_forward_long(const T* x, const unsigned char* padding, T* y, i64 rows, i64 keys, i64 batch_rows,
                                     i64 queries) {
  const Row<WARP> row(rows, keys);
  const Mask mask(padding, row.index, row.keys, batch_rows, queries);
  float largest = LOWEST, sum = 0.f;
  for (int item = 0; row.column(item) < row.keys; ++item) {
    const float before = largest;
    Chunk chunk = masked(row.read(x, item), mask.hidden(row.column(item)), largest);
    sum = sum * fast_exp2((before - largest) * LOG2_E) + exponentiate(chunk, largest);
  }
  float top = warp_reduce(largest, Max());
  sum = warp_reduce(sum * fast_exp2((largest - top) * LOG2_E), Sum());
  for (int item = 0; row.column(item) < row.keys; ++item) {
    Chunk chunk = masked(row.read(x, item), mask.hidden(row.column(item)), top);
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
