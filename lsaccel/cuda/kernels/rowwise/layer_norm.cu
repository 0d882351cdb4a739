// total = residual + dropout(x + bias);  normed = (total - mean) / deviation * gamma + beta
// over [rows, WIDTH]. A null pointer leaves its part out, and RMS takes the mean to be zero. A group of threads
// holds one row in registers, and a block holds a few rows.
//
// With DEFERRED_RESIDUAL, the residual is an earlier `normed` that was never written, and `residual` is its `total`.
// x, residual and total are stored divided by 2^HEADROOM, and their gradients are not.
#include <common/random.cuh>

constexpr float STORED = 1.f / (1 << HEADROOM);
constexpr bool WHOLE = WIDTH % CHUNK == 0;
constexpr int CHUNKS = (WIDTH + CHUNK - 1) / CHUNK;

template <int THREADS>
struct RowGroup {
  static constexpr int ITEMS = (CHUNKS + THREADS - 1) / THREADS;
  static DEVICE int index() { return threadIdx.x / THREADS; }
  static DEVICE int chunk(int item) { return threadIdx.x % THREADS + item * THREADS; }
  static DEVICE bool inside(int item, int i) {
    return WIDTH == ITEMS * THREADS * CHUNK || chunk(item) * CHUNK + i < WIDTH;
  }
  // Zeros for a null matrix.
  static DEVICE Packed<T> read(const T* matrix, i64 row, int item) {
    return matrix ? load<WHOLE>(matrix + row * WIDTH, chunk(item) * CHUNK, WIDTH) : Packed<T>{};
  }
  template <class E>
  static DEVICE void write(E* matrix, i64 row, int item, const Chunk& values) {
    store<WHOLE>(matrix + row * WIDTH, chunk(item) * CHUNK, WIDTH, values);
  }
};

template <class Row>
DEVICE Chunk finish_norm(Chunk centred, float reciprocal, const T* gamma, const T* beta, int item) {
  const Chunk scale = Row::read(gamma, 0, item).widen(), shift = Row::read(beta, 0, item).widen();
  UNROLL for (int i = 0; i < CHUNK; ++i) centred[i] = centred[i] * reciprocal * (gamma ? scale[i] : 1.f) + shift[i];
  return centred;
}

constexpr int FORWARD_THREADS = FORWARD_ROWS * FORWARD_ROW_THREADS;

KERNEL(FORWARD_THREADS) layer_norm_forward(const T* x, const T* bias, const T* residual, const T* gamma, const T* beta,
                                           T* total, T* normed, float* statistics, i64 rows, float epsilon,
                                           const u64* seed, i64 site, float rate, const float2* earlier_statistics,
                                           const T* earlier_gamma, const T* earlier_beta) {
  using Row = RowGroup<FORWARD_ROW_THREADS>;
  __shared__ float scratch[2][FORWARD_THREADS / WARP];
  const i64 row = i64(blockIdx.x) * FORWARD_ROWS + Row::index();
  const bool live = row < rows;  // the other rows still have to reach the barriers

  Packed<T> inputs[Row::ITEMS] = {}, residuals[Row::ITEMS] = {};
  UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
    if (live) inputs[item] = Row::read(x, row, item), residuals[item] = Row::read(residual, row, item);
  }
  if (DEFERRED_RESIDUAL && live) {
    const auto [mean, reciprocal] = earlier_statistics[row];
    UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
      Chunk chunk = residuals[item].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] = Row::inside(item, i) ? chunk[i] - mean : 0.f;
      residuals[item] = narrow<T>(finish_norm<Row>(chunk, reciprocal, earlier_gamma, earlier_beta, item));
    }
  }
  const Dropout dropout(seed, site, rate);
  Chunk values[Row::ITEMS];
  float sum[1] = {};
  UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
    Chunk& chunk = values[item] = inputs[item].widen();
    if (total) {
      const Chunk offset = Row::read(bias, 0, item).widen(), stream = residuals[item].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] += STORED * offset[i];
      dropout.apply(chunk, row * CHUNKS + Row::chunk(item));
      UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] += stream[i];
      if (live) Row::write(total, row, item, chunk);
      chunk = narrow<T>(chunk).widen();  // the backward pass will see the rounded total
    }
    UNROLL for (int i = 0; i < CHUNK; ++i) sum[0] += chunk[i];
  }
  if (!statistics) return;

  if (!RMS) group_reduce<FORWARD_ROW_THREADS>(sum, Sum(), scratch[0]);
  const float mean = RMS ? 0.f : sum[0] * (1.f / WIDTH);
  float squares[1] = {};
  UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      values[item][i] -= mean;
      if (Row::inside(item, i)) squares[0] += values[item][i] * values[item][i];
    }
  }
  group_reduce<FORWARD_ROW_THREADS>(squares, Sum(), scratch[1]);
  if (!live) return;
  const float reciprocal = rsqrtf(squares[0] * (1.f / WIDTH) + epsilon);
  if (Row::chunk(0) == 0) statistics[2 * row] = mean, statistics[2 * row + 1] = reciprocal;
  if (!normed) return;
  UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
    Row::write(normed, row, item, finish_norm<Row>(values[item], reciprocal, gamma, beta, item));
  }
}

constexpr int BACKWARD_THREADS = BACKWARD_ROWS * BACKWARD_ROW_THREADS;
using BackwardRow = RowGroup<BACKWARD_ROW_THREADS>;

// What the backward pass reads for one row; all zero for a row past the end.
struct RowInputs {
  Packed<T> d_output[BackwardRow::ITEMS], d_stream[BackwardRow::ITEMS], total[BackwardRow::ITEMS];
  float mean, reciprocal;
};

// Adds the column sums of the block's rows, in order, into row `index` of `partials`.
DEVICE void write_column_sums(Chunk (&sums)[BackwardRow::ITEMS], float* partials, i64 index) {
  if constexpr (BACKWARD_ROWS > 1) {
    static_assert(BACKWARD_ROWS == 1 || BackwardRow::ITEMS == 1);
    __shared__ float by_thread[CHUNK][BACKWARD_THREADS];
    __syncthreads();
    UNROLL for (int i = 0; i < CHUNK; ++i) by_thread[i][threadIdx.x] = sums[0][i];
    __syncthreads();
    if (BackwardRow::index() > 0) return;
    UNROLL for (int other = 1; other < BACKWARD_ROWS; ++other) {
      UNROLL for (int i = 0; i < CHUNK; ++i) sums[0][i] += by_thread[i][threadIdx.x + other * BACKWARD_ROW_THREADS];
    }
  }
  UNROLL for (int item = 0; item < BackwardRow::ITEMS; ++item) BackwardRow::write(partials, index, item, sums[item]);
}

// The grid strides down the rows and keeps column sums in registers. partials is
// [blocks, 3, WIDTH]: the gradients of gamma, beta and bias.
KERNEL(BACKWARD_THREADS, BACKWARD_RESIDENT)
layer_norm_backward(const T* d_output, const T* d_stream, const T* total, const float* statistics, const T* gamma,
                    T* d_x, T* d_total, float* partials, i64 rows, i64 stream_is_normed, const u64* seed, i64 site,
                    float rate) {
  using Row = BackwardRow;
  __shared__ float scratch[2][2 * BACKWARD_THREADS / WARP];
  const auto read_row = [&](i64 row) {
    RowInputs inputs = {};
    if (row >= rows) return inputs;
    UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
      inputs.d_output[item] = Row::read(d_output, row, item);
      inputs.d_stream[item] = Row::read(d_stream, row, item);
      inputs.total[item] = Row::read(total, row, item);
    }
    if (total) inputs.mean = statistics[2 * row], inputs.reciprocal = statistics[2 * row + 1];
    return inputs;
  };

  const i64 stride = i64(gridDim.x) * BACKWARD_ROWS;
  i64 first = i64(blockIdx.x) * BACKWARD_ROWS;
  RowInputs next = read_row(first + Row::index());
  const Dropout dropout(seed, site, rate);
  Packed<T> scales[Row::ITEMS];
  UNROLL for (int item = 0; item < Row::ITEMS; ++item) scales[item] = Row::read(gamma, 0, item);
  Chunk d_gamma[Row::ITEMS] = {}, d_beta[Row::ITEMS] = {}, d_bias[Row::ITEMS] = {};

  for (int turn = 0; first < rows; first += stride, turn ^= 1) {
    const i64 row = first + Row::index();
    const RowInputs inputs = next;
    next = read_row(row + stride);  // in flight while this row is reduced

    Chunk gradient[Row::ITEMS], standard[Row::ITEMS];
    UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
      gradient[item] = inputs.d_output[item].widen();
      if (stream_is_normed) {
        const Chunk stream = inputs.d_stream[item].widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) gradient[item][i] += stream[i];
      }
    }
    if (total) {
      float sums[2] = {};
      UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
        const Chunk value = inputs.total[item].widen(), scale = scales[item].widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) {
          standard[item][i] = (value[i] - inputs.mean) * inputs.reciprocal;
          d_gamma[item][i] += gradient[item][i] * standard[item][i];
          d_beta[item][i] += gradient[item][i];
          if (gamma) gradient[item][i] *= scale[i];
          sums[0] += gradient[item][i];
          sums[1] += gradient[item][i] * standard[item][i];
        }
      }
      group_reduce<BACKWARD_ROW_THREADS>(sums, Sum(), scratch[turn]);
      const float mean = RMS ? 0.f : sums[0] * (1.f / WIDTH), along = sums[1] * (1.f / WIDTH);
      UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
        UNROLL for (int i = 0; i < CHUNK; ++i) {
          gradient[item][i] = (gradient[item][i] - mean - standard[item][i] * along) * (STORED * inputs.reciprocal);
        }
      }
    }
    if (row >= rows) continue;
    UNROLL for (int item = 0; item < Row::ITEMS; ++item) {
      Chunk& chunk = gradient[item];
      if (!stream_is_normed) {
        const Chunk stream = inputs.d_stream[item].widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] += stream[i];
      }
      Row::write(d_total, row, item, chunk);
      dropout.apply(chunk, row * CHUNKS + Row::chunk(item));
      if (d_x) Row::write(d_x, row, item, chunk);
      UNROLL for (int i = 0; i < CHUNK; ++i) d_bias[item][i] += chunk[i];
    }
  }
  write_column_sums(d_gamma, partials, 3 * i64(blockIdx.x));
  write_column_sums(d_beta, partials, 3 * i64(blockIdx.x) + 1);
  write_column_sums(d_bias, partials, 3 * i64(blockIdx.x) + 2);
}
