// Adafactor with transformers' arithmetic. For each matrix, with g = scale * gradient and b = 1 - step^decay_rate:
//
//   r = b * r + (1 - b) * (mean of g^2 along each row + epsilon)      adafactor_sums, adafactor_moments
//   c = b * c + (1 - b) * (mean of g^2 along each column + epsilon)
//   u = g / sqrt(r / mean(r)) / sqrt(c)
//   u = u * rate / max(1, rms(u) / clip_threshold)                    adafactor_squares, adafactor_rates
//   u = m = beta1 * m + (1 - beta1) * u, if there is a momentum       adafactor_update
//   w = w - weight_decay * rate * w - u
//
// A vector is a matrix of one row: c is then its whole second moment, and r drops out.
// A block takes a tile of HEIGHT x THREADS, a warp IN_FLIGHT of its rows at a time, and a lane eight columns.
// adafactor_rates alone has a block for each parameter.
#include <optim/settings.cuh>

constexpr int WARPS = THREADS / WARP, IN_FLIGHT = 2;
static_assert(THREADS == WARP * CHUNK && HEIGHT <= THREADS, "a warp covers a row, and a thread a row or a column");

// These two mirror the named tuples in ops/adafactor.py.
struct Matrix {
  i64 slot, start, state_start, rows, columns, row_start, column_start, first_tile;
};
struct Span {
  i64 group, size, first_tile, tiles;
};

// The block's tile. One whose parameter is left out has no rows.
struct Tile {
  Matrix matrix;
  i64 across, down, first_row, first_column;
  int rows, columns;
  float scale;

  DEVICE Tile(const Coefficients<double>* coefficients, const Matrix* matrices, const int* owners) {
    matrix = matrices[owners[blockIdx.x]];
    across = (matrix.columns + THREADS - 1) / THREADS, down = (matrix.rows + HEIGHT - 1) / HEIGHT;
    const int index = blockIdx.x - matrix.first_tile;
    first_row = i64(index / int(across)) * HEIGHT, first_column = i64(index % int(across)) * THREADS;
    rows = matrix.rows - first_row < HEIGHT ? matrix.rows - first_row : HEIGHT;
    columns = matrix.columns - first_column < THREADS ? matrix.columns - first_column : THREADS;
    if (coefficients[matrix.slot].active == 0.0) rows = 0;
    scale = coefficients[matrix.slot].scale;
  }

  static DEVICE int column() { return threadIdx.x % WARP * CHUNK; }
  DEVICE i64 offset(int row) const { return (first_row + row) * matrix.columns + first_column; }
  DEVICE bool in_chunks() const { return matrix.columns % CHUNK == 0 && matrix.start % CHUNK == 0; }

  template <class E>
  DEVICE void write(E* row, const Chunk& chunk) const {
    in_chunks() ? store<true>(row, column(), columns, chunk) : store<false>(row, column(), columns, chunk);
  }

  // Whole warps call `visit(row, g, w)`. Columns past the tile's end, and weights that are null, read as zero.
  template <class Visit>
  DEVICE void for_each_row(const T* gradients, const T* weights, Visit visit) const {
    in_chunks() ? sweep<true>(gradients, weights, visit) : sweep<false>(gradients, weights, visit);
  }

  template <bool ALIGNED, class Visit>
  DEVICE void sweep(const T* gradients, const T* weights, Visit visit) const {
    for (int first = threadIdx.x / WARP * IN_FLIGHT; first < rows; first += WARPS * IN_FLIGHT) {
      Packed<T> g[IN_FLIGHT], w[IN_FLIGHT] = {};
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
        const i64 start = matrix.start + offset(first + i), width = first + i < rows ? columns : 0;
        g[i] = load<ALIGNED>(gradients + start, column(), width);
        if (weights) w[i] = load<ALIGNED>(weights + start, column(), width);
      }
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
        Chunk scaled = g[i].widen();
        UNROLL for (int j = 0; j < CHUNK; ++j) scaled[j] *= scale;
        if (first + i < rows) visit(first + i, scaled, w[i].widen());
      }
    }
  }
};

DEVICE float block_sum(float value) {
  __shared__ float scratch[WARPS];
  float values[1] = {value};
  group_reduce<THREADS>(values, Sum{}, scratch);
  __syncthreads();
  return values[0];
}

DEVICE float strided_sum(const float* values, i64 first, i64 end, i64 step, i64 stride) {
  float sum = 0.f;
  _Pragma("unroll 8") for (i64 i = first; i < end; i += step) sum += values[i * stride];
  return sum;
}

// row_sums is [tiles, HEIGHT], column_sums [tiles, THREADS] and weight_sums [tiles]. All are sums of squares.
KERNEL(THREADS) adafactor_sums(const Coefficients<double>* coefficients, const Matrix* matrices, const int* owners,
                               const T* gradients, const T* weights, float* row_sums, float* column_sums,
                               float* weight_sums) {
  __shared__ float by_warp[WARPS][THREADS];
  const Tile tile(coefficients, matrices, owners);
  row_sums += i64(blockIdx.x) * HEIGHT;
  Chunk columns = {};
  float of_weights = 0.f;
  tile.for_each_row(gradients, weights, [&](int row, const Chunk& g, const Chunk& w) {
    float sum = 0.f;
    UNROLL for (int j = 0; j < CHUNK; ++j) {
      sum = fmaf(g[j], g[j], sum), columns[j] = fmaf(g[j], g[j], columns[j]);
      of_weights = fmaf(w[j], w[j], of_weights);
    }
    sum = warp_reduce(sum, Sum{});
    if (threadIdx.x % WARP == 0) row_sums[row] = sum;
  });
  if (threadIdx.x >= tile.rows && threadIdx.x < HEIGHT) row_sums[threadIdx.x] = 0.f;
  UNROLL for (int j = 0; j < CHUNK; ++j) by_warp[threadIdx.x / WARP][Tile::column() + j] = columns[j];
  of_weights = block_sum(of_weights);
  column_sums[i64(blockIdx.x) * THREADS + threadIdx.x] = strided_sum(&by_warp[0][threadIdx.x], 0, WARPS, 1, THREADS);
  if (threadIdx.x == 0) weight_sums[blockIdx.x] = of_weights;
}

// A matrix's leftmost tiles update r, and its topmost c. row_totals [tiles] gets the sum of the r that each wrote.
KERNEL(THREADS) adafactor_moments(const Coefficients<double>* coefficients, const Matrix* matrices, const int* owners,
                                  const i64* steps, const float* row_sums, const float* column_sums, float epsilon,
                                  float decay_rate, float* moments, float* row_totals) {
  const Tile tile(coefficients, matrices, owners);
  const Matrix& matrix = tile.matrix;
  const auto follow = [&](float& moment, float mean) {
    const float gain = powf(float(steps[matrix.slot]), decay_rate);
    return moment = fmaf(gain, mean + epsilon, (1.f - gain) * moment);
  };
  float r = 0.f;
  if (tile.first_column == 0 && threadIdx.x < tile.rows) {
    const float sum = strided_sum(row_sums + i64(blockIdx.x) * HEIGHT + threadIdx.x, 0, tile.across, 1, HEIGHT);
    r = follow(moments[matrix.row_start + tile.first_row + threadIdx.x], sum / matrix.columns);
  }
  if (tile.first_row == 0 && tile.rows > 0 && threadIdx.x < tile.columns) {
    const float* sums = column_sums + i64(blockIdx.x) * THREADS + threadIdx.x;
    const float sum = strided_sum(sums, 0, tile.down, 1, tile.across * THREADS);
    follow(moments[matrix.column_start + tile.first_column + threadIdx.x], sum / matrix.rows);
  }
  r = block_sum(r);
  if (threadIdx.x == 0) row_totals[blockIdx.x] = r;
}

// Calls `visit(row, u, w)` as Tile::for_each_row does, with u not yet clipped. The whole block must call it.
template <class Visit>
DEVICE void for_each_update(const Tile& tile, const T* gradients, const T* weights, const float* moments,
                            const float* row_totals, Visit visit) {
  __shared__ float by_row[HEIGHT], by_column[THREADS];
  const Matrix& matrix = tile.matrix;
  const float total = strided_sum(row_totals + matrix.first_tile, threadIdx.x, tile.down, THREADS, tile.across);
  const float r = threadIdx.x < tile.rows ? moments[matrix.row_start + tile.first_row + threadIdx.x] : 1.f;
  const float c = threadIdx.x < tile.columns ? moments[matrix.column_start + tile.first_column + threadIdx.x] : 1.f;
  const float mean = block_sum(total) / matrix.rows;
  if (threadIdx.x < HEIGHT) by_row[threadIdx.x] = 1.f / sqrtf(r / mean);
  by_column[threadIdx.x] = 1.f / sqrtf(c);
  __syncthreads();
  Chunk columns;
  UNROLL for (int j = 0; j < CHUNK; ++j) columns[j] = by_column[Tile::column() + j];
  tile.for_each_row(gradients, weights, [&](int row, Chunk u, const Chunk& w) {
    UNROLL for (int j = 0; j < CHUNK; ++j) u[j] *= by_row[row] * columns[j];
    visit(row, u, w);
  });
}

KERNEL(THREADS) adafactor_squares(const Coefficients<double>* coefficients, const Matrix* matrices, const int* owners,
                                  const T* gradients, const float* moments, const float* row_totals, float* sums) {
  const Tile tile(coefficients, matrices, owners);
  float sum = 0.f;
  for_each_update(tile, gradients, nullptr, moments, row_totals, [&](int, const Chunk& u, const Chunk&) {
    UNROLL for (int j = 0; j < CHUNK; ++j) sum = fmaf(u[j], u[j], sum);
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// rates [slots, 2] gets the factors of u and of the weight decay, and rms [slots] the weights' root mean square.
KERNEL(THREADS) adafactor_rates(const Coefficients<double>* coefficients, const Settings* settings, const Span* spans,
                                const i64* steps, const float* weight_sums, const float* update_sums, float least_scale,
                                float clip_threshold, i64 scale_parameter, i64 relative_step, i64 warmup_init,
                                float* rms, float* rates) {
  const int slot = blockIdx.x;
  const Span span = spans[slot];
  const auto root_mean = [&](const float* sums) {
    return sqrtf(block_sum(strided_sum(sums + span.first_tile, threadIdx.x, span.tiles, THREADS, 1)) / span.size);
  };
  const float of_weights = root_mean(weight_sums), of_update = root_mean(update_sums);
  if (threadIdx.x > 0) return;
  rates[2 * slot] = rates[2 * slot + 1] = 0.f;
  if (coefficients[slot].active == 0.0 || span.size == 0) return;
  const float step = steps[slot];
  float rate = settings[span.group].learning_rate;
  if (relative_step) rate = fminf(warmup_init ? 1e-6f * step : 1e-2f, 1.f / sqrtf(step));
  if (scale_parameter) rate *= fmaxf(least_scale, of_weights);
  rms[slot] = of_weights;
  rates[2 * slot] = rate / fmaxf(1.f, of_update / clip_threshold);
  rates[2 * slot + 1] = rate * float(settings[span.group].weight_decay);
}

KERNEL(THREADS) adafactor_update(const Coefficients<double>* coefficients, const Matrix* matrices, const int* owners,
                                 const T* gradients, const float* moments, const float* row_totals, const float* rates,
                                 T* weights, float* momenta) {
  const Tile tile(coefficients, matrices, owners);
  const i64 slot = tile.matrix.slot;
  const float rate = rates[2 * slot], decay = rates[2 * slot + 1];
  const float beta1 = coefficients[slot].beta1, gain = coefficients[slot].gain1;
  for_each_update(tile, gradients, weights, moments, row_totals, [&](int row, Chunk u, Chunk w) {
    UNROLL for (int j = 0; j < CHUNK; ++j) u[j] *= rate;
    if (momenta) {
      float* own = momenta + tile.matrix.state_start + tile.offset(row);
      const Chunk m = load<false>(own, Tile::column(), tile.columns).widen();
      UNROLL for (int j = 0; j < CHUNK; ++j) u[j] = fmaf(gain, u[j], beta1 * m[j]);
      tile.write(own, u);
    }
    UNROLL for (int j = 0; j < CHUNK; ++j) w[j] = fmaf(-decay, w[j], w[j]) - u[j];
    tile.write(weights + tile.matrix.start + tile.offset(row), w);
  });
}
