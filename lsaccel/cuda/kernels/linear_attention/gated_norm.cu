// y = x / sqrt(mean(x^2) + epsilon) * weight * swish(gate), over each head's HEAD_SIZE columns.
//
// x and y are [rows, heads * HEAD_SIZE], the gate is as many columns of a wider matrix, and all heads share the
// weight. A team of TEAM lanes takes one head of one row, and the grid strides on from there.
#include <common/common.cuh>

constexpr int THREADS = 256, TEAMS = THREADS / TEAM;
constexpr int PASSES = (HEAD_SIZE + TEAM * CHUNK - 1) / (TEAM * CHUNK);

DEVICE int column_in(int pass) { return (pass * TEAM + threadIdx.x % TEAM) * CHUNK; }
DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-x * LOG2_E)); }

// A lane's part of a head. A team without work has a width of zero, and still takes part in the shuffles.
struct Head {
  Chunk chunks[PASSES];

  DEVICE Head(const T* first, int width) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      chunks[pass] = load<HEADS_ALIGNED>(first, column_in(pass), width).widen();
    }
  }
  DEVICE float& operator[](int i) { return chunks[i / CHUNK][i % CHUNK]; }
  DEVICE void write(T* first, int width) const {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) store<HEADS_ALIGNED>(first, column_in(pass), width, chunks[pass]);
  }
  DEVICE float mean_product(Head& other) {
    float sum = 0.f;
    UNROLL for (int i = 0; i < PASSES * CHUNK; ++i) sum += (*this)[i] * other[i];
    return warp_reduce<TEAM>(sum, Sum()) / HEAD_SIZE;
  }
};

KERNEL(THREADS) gated_norm_forward(const T* x, const T* gates, i64 gate_start, i64 gate_stride, const T* weight,
                                   float epsilon, T* y, i64 heads, i64 rows) {
  const u32 item = blockIdx.x * TEAMS + threadIdx.x / TEAM;
  const int width = item < rows * heads ? HEAD_SIZE : 0;
  const i64 gate_at = item / u32(heads) * gate_stride + gate_start + item % u32(heads) * HEAD_SIZE;
  Head values(x + i64(item) * HEAD_SIZE, width), gate(gates + gate_at, width), weights(weight, HEAD_SIZE);
  const float scale = rsqrtf(values.mean_product(values) + epsilon);
  UNROLL for (int i = 0; i < PASSES * CHUNK; ++i) values[i] *= scale * weights[i] * gate[i] * sigmoid(gate[i]);
  values.write(y + i64(item) * HEAD_SIZE, width);
}

// The gate's gradient goes to the same columns of `d_gates`. Each block writes a row of the weight's partial sums.
KERNEL(THREADS) gated_norm_backward(const T* d_y, const T* x, const T* gates, i64 gate_start, i64 gate_stride,
                                    const T* weight, float epsilon, T* d_x, T* d_gates, float* partials,
                                    i64 heads, i64 rows) {
  __shared__ float by_team[TEAMS][TEAM * CHUNK];
  Head weights(weight, HEAD_SIZE), d_weights(weight, 0);
  for (i64 first = i64(blockIdx.x) * TEAMS; first < rows * heads; first += i64(gridDim.x) * TEAMS) {
    const u32 item = first + threadIdx.x / TEAM;
    const int width = item < rows * heads ? HEAD_SIZE : 0;
    const i64 at = i64(item) * HEAD_SIZE;
    const i64 gate_at = item / u32(heads) * gate_stride + gate_start + item % u32(heads) * HEAD_SIZE;
    Head gradient(d_y + at, width), values(x + at, width), gate(gates + gate_at, width);
    const float inverse_size = rsqrtf(values.mean_product(values) + epsilon), scale = width ? inverse_size : 0.f;
    UNROLL for (int i = 0; i < PASSES * CHUNK; ++i) {
      const float opening = sigmoid(gate[i]), swish = gate[i] * opening;
      values[i] *= scale;
      d_weights[i] += gradient[i] * values[i] * swish;
      gate[i] = gradient[i] * values[i] * weights[i] * (opening + swish * (1.f - opening));
      gradient[i] *= weights[i] * swish;
    }
    const float along_values = gradient.mean_product(values);
    UNROLL for (int i = 0; i < PASSES * CHUNK; ++i) gradient[i] = (gradient[i] - values[i] * along_values) * scale;
    gradient.write(d_x + at, width);
    gate.write(d_gates + gate_at, width);
  }
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    UNROLL for (int i = 0; i < CHUNK; ++i) by_team[threadIdx.x / TEAM][column_in(0) + i] = d_weights.chunks[pass][i];
    __syncthreads();
    const int column = pass * TEAM * CHUNK + threadIdx.x;
    if (threadIdx.x < TEAM * CHUNK && column < HEAD_SIZE) {
      float sum = 0.f;
      for (int team = 0; team < TEAMS; ++team) sum += by_team[team][threadIdx.x];
      partials[i64(blockIdx.x) * HEAD_SIZE + column] = sum;
    }
    __syncthreads();
  }
}
