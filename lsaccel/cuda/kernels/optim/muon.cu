// Muon's passes over memory, before and after the matrix products that orthogonalise:
//
//   g = scale * gradient
//   m = m + (1 - momentum) * (g - m)                             muon_momentum
//   u = g + momentum * (m - g), or m without Nesterov's step
//   x = u / max(|u|, SMALLEST_NORM)                              muon_direction
//   w = w - decay * w - learning_rate * factor * x               muon_update, once x is orthogonal
//
// A launch takes matrices of `size` elements each, which `places` finds in the flat buffers. x is [matrices, size],
// of type X. Block (i, j) takes tile i of matrix j, and a thread CHUNKS runs of eight elements. IN_CHUNKS promises
// that every matrix begins and ends on a multiple of eight.
#include <optim/settings.cuh>

constexpr int CHUNKS = TILE / (THREADS * CHUNK);
constexpr float SMALLEST_NORM = 1e-7f;
constexpr bool HAS_COPY = sizeof(T) == 2;

// Mirrors `Place` in ops/muon.py.
struct alignas(16) Place {
  i64 slot, group, start, state_start;
};

DEVICE i64 index_of(int chunk) { return i64(blockIdx.x) * TILE + (chunk * THREADS + threadIdx.x) * CHUNK; }

DEVICE float block_sum(float value) {
  __shared__ float scratch[THREADS / WARP];
  float values[1] = {value};
  group_reduce<THREADS>(values, Sum{}, scratch);
  return values[0];
}

// A thread's gradients and momenta. All its loads are in flight at once.
struct Share {
  Packed<T> gradients[CHUNKS];
  Packed<float> momenta[CHUNKS];

  DEVICE Share(const Place& place, const T* all_gradients, const float* all_momenta, i64 size) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      gradients[c] = load<IN_CHUNKS>(all_gradients + place.start, index_of(c), size);
      momenta[c] = load<IN_CHUNKS>(all_momenta + place.state_start, index_of(c), size);
    }
  }
};

DEVICE float direction(float g, float m, float momentum, bool nesterov) {
  return nesterov ? fmaf(momentum, m - g, g) : m;
}

KERNEL(THREADS) muon_momentum(const Coefficients<double>* coefficients, const Settings* settings, const Place* places,
                              const T* gradients, i64 size, i64 nesterov, float* momenta, float* sums) {
  const Place place = places[blockIdx.y];
  float sum = 0.f;
  if (coefficients[place.slot].active != 0.0) {
    const float scale = coefficients[place.slot].scale, momentum = settings[place.group].beta1;
    const float gain = coefficients[place.slot].gain1;
    const Share share(place, gradients, momenta, size);
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      const Chunk gradient = share.gradients[c].widen();
      Chunk m = share.momenta[c].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) {
        const float g = scale * gradient[i];
        m[i] = fmaf(gain, g - m[i], m[i]);
        const float u = direction(g, m[i], momentum, nesterov);
        sum = fmaf(u, u, sum);
      }
      store<IN_CHUNKS>(momenta + place.state_start, index_of(c), size, m);
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[i64(blockIdx.y) * gridDim.x + blockIdx.x] = sum;
}

KERNEL(THREADS) muon_direction(const Coefficients<double>* coefficients, const Settings* settings, const Place* places,
                               const T* gradients, i64 size, i64 nesterov, const float* momenta, const float* sums,
                               X* x) {
  const Place place = places[blockIdx.y];
  const bool active = coefficients[place.slot].active != 0.0;
  const float scale = coefficients[place.slot].scale, momentum = settings[place.group].beta1;
  const Share share(place, gradients, momenta, size);
  float sum = 0.f;
  for (int tile = threadIdx.x; tile < gridDim.x; tile += THREADS) sum += sums[i64(blockIdx.y) * gridDim.x + tile];
  const float shrink = 1.f / fmaxf(sqrtf(block_sum(sum)), SMALLEST_NORM);
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const Chunk gradient = share.gradients[c].widen(), m = share.momenta[c].widen();
    Chunk u;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      u[i] = active ? shrink * direction(scale * gradient[i], m[i], momentum, nesterov) : 0.f;
    }
    store<IN_CHUNKS>(x + blockIdx.y * size, index_of(c), size, u);
  }
}

KERNEL(THREADS) muon_update(const Coefficients<double>* coefficients, const Settings* settings, const Place* places,
                            const X* x, i64 size, float factor, i64 follow_copy, float* weights, T* copy) {
  const Place place = places[blockIdx.y];
  if (coefficients[place.slot].active == 0.0) return;
  const float decay = coefficients[place.slot].decay, rate = float(settings[place.group].learning_rate) * factor;
  weights += HAS_COPY ? place.state_start : place.start;
  Packed<X> directions[CHUNKS];
  Packed<float> earlier[CHUNKS];
  Packed<T> copies[CHUNKS] = {};
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    directions[c] = load<IN_CHUNKS>(x + blockIdx.y * size, index_of(c), size);
    earlier[c] = load<IN_CHUNKS>(weights, index_of(c), size);
    if (HAS_COPY && follow_copy) copies[c] = load<IN_CHUNKS>(copy + place.start, index_of(c), size);
  }
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const Chunk u = directions[c].widen(), seen = copies[c].widen();
    Chunk w = earlier[c].widen();
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      if (HAS_COPY && follow_copy && to_float(from_float<T>(w[i])) != seen[i]) w[i] = seen[i];
      w[i] = fmaf(-rate, u[i], fmaf(-decay, w[i], w[i]));
    }
    store<IN_CHUNKS>(weights, index_of(c), size, w);
    if constexpr (HAS_COPY) store<IN_CHUNKS>(copy + place.start, index_of(c), size, w);
  }
}
