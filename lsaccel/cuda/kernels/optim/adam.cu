// Adam, with unscaling, clipping and the 16-bit copy of the weights in one pass:
//
//   g = scale * gradient + l2 * w
//   m = beta1 * m + (1 - beta1) * g
//   v = beta2 * v + (1 - beta2) * g^2
//   w = w - decay * w - step_size * m / (sqrt(v) + epsilon)
//
// adam_coefficients: settings [groups], steps [slots] -> coefficients [slots]; a thread a parameter.
// adam_update: flat buffers; a block takes one part of a tile, and a thread QUADS runs of four
// elements, so that each fp32 access of a warp covers 512 adjacent bytes.
#include <optim/flat_tiles.cuh>
#include <optim/settings.cuh>

KERNEL(THREADS) adam_coefficients(const Settings* settings, const int* groups, const double* norm,
                                  const float* loss_scale, const float* skip, i64 slots, i64* steps,
                                  Coefficients<double>* coefficients) {
  const i64 slot = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (slot >= slots) return;
  coefficients[slot] = {};
  const int group = groups ? groups[slot] : 0;
  if (group < 0 || (skip && *skip != 0.f)) return;

  const Settings s = settings[group];
  double scale = loss_scale ? s.gradient_scale / *loss_scale : s.gradient_scale;
  if (norm) {
    const double unscaled = *norm * fabs(scale);
    if (!(float(unscaled) <= -LOWEST)) return;
    if (s.max_norm > 0.0 && unscaled + s.clip_epsilon > s.max_norm) scale *= s.max_norm / (unscaled + s.clip_epsilon);
  }
  const double step = double(++steps[slot]);
  const double correction1 = 1.0 - pow(s.beta1, step), correction2 = sqrt(1.0 - pow(s.beta2, step));
  coefficients[slot] = {1.0, scale, s.l2, s.beta1, 1.0 - s.beta1, s.beta2, 1.0 - s.beta2,
                        s.epsilon + s.corrected_epsilon * correction2,
                        s.learning_rate * correction2 / correction1, s.learning_rate * s.weight_decay};
}

constexpr int QUAD = 4;
constexpr bool HAS_COPY = sizeof(T) == 2;

template <class E, int N>
struct alignas(sizeof(E) * N) Run {
  E values[N];
};

struct Buffers {
  const T* gradients;
  float *weights, *first, *second, *largest;
  T* copy;
};

// N neighbours from every buffer. The gradients and the model's own weights are at `index`, and
// the optimizer's state at `index + shift`.
template <int N>
struct Elements {
  Run<T, N> gradient, copy;
  Run<float, N> weight, first, second, largest;

  template <class E> DEVICE static void read(Run<E, N>& run, const E* from) { run = *reinterpret_cast<const Run<E, N>*>(from); }
  template <class E> DEVICE static void write(const Run<E, N>& run, E* to) { *reinterpret_cast<Run<E, N>*>(to) = run; }

  DEVICE void load(const Buffers& b, i64 index, i64 shift) {
    read(gradient, b.gradients + index);
    read(weight, b.weights + index + (HAS_COPY ? shift : 0));
    read(first, b.first + index + shift);
    read(second, b.second + index + shift);
    if constexpr (AMSGRAD) read(largest, b.largest + index + shift);
    if constexpr (FOLLOW_COPY) read(copy, b.copy + index);
  }

  DEVICE void update(const Coefficients<float>& c) {
    UNROLL for (int i = 0; i < N; ++i) {
      float w = weight.values[i];
      if constexpr (FOLLOW_COPY) {
        if (to_float(from_float<T>(w)) != to_float(copy.values[i])) w = to_float(copy.values[i]);
      }
      // Explicit fmaf, so that the vector and the scalar path round alike.
      const float g = fmaf(c.l2, w, c.scale * to_float(gradient.values[i]));
      const float m = first.values[i] = fmaf(c.gain1, g, c.beta1 * first.values[i]);
      float v = second.values[i] = fmaf(c.gain2 * g, g, c.beta2 * second.values[i]);
      if constexpr (AMSGRAD) v = largest.values[i] = fmaxf(largest.values[i], v);
      weight.values[i] = fmaf(-c.step_size, m / (sqrtf(v) + c.epsilon), fmaf(-c.decay, w, w));
      copy.values[i] = from_float<T>(weight.values[i]);
    }
  }

  DEVICE void store(const Buffers& b, i64 index, i64 shift) const {
    write(weight, b.weights + index + (HAS_COPY ? shift : 0));
    write(first, b.first + index + shift);
    write(second, b.second + index + shift);
    if constexpr (AMSGRAD) write(largest, b.largest + index + shift);
    if constexpr (HAS_COPY) write(copy, b.copy + index);
  }
};

KERNEL(THREADS) adam_update(const Coefficients<double>* coefficients, const T* gradients, const Tile* tiles, i64 size,
                            float* weights, float* first, float* second, float* largest, T* copy) {
  constexpr int STRIDE = THREADS * QUAD, PART = STRIDE * QUADS, PARTS = TILE / PART;
  static_assert(TILE % PART == 0, "blocks must divide a tile");
  const Tile tile = find_tile(tiles, blockIdx.x / PARTS, size);
  const Coefficients<double> exact = coefficients[tile.slot];
  const i64 start = tile.origin() + blockIdx.x % PARTS * PART + threadIdx.x * QUAD;
  if (exact.active == 0.0 || start >= tile.end) return;
  const Coefficients<float> c = {1.f, float(exact.scale), float(exact.l2), float(exact.beta1), float(exact.gain1),
                                 float(exact.beta2), float(exact.gain2), float(exact.epsilon),
                                 float(exact.step_size), float(exact.decay)};
  const Buffers buffers = {gradients, weights, first, second, largest, copy};

  if (tile.holds(start, (QUADS - 1) * STRIDE + QUAD)) {
    Elements<QUAD> quads[QUADS];
    UNROLL for (int q = 0; q < QUADS; ++q) quads[q].load(buffers, start + q * STRIDE, tile.shift);
    UNROLL for (int q = 0; q < QUADS; ++q) {
      quads[q].update(c);
      quads[q].store(buffers, start + q * STRIDE, tile.shift);
    }
    return;
  }
  _Pragma("unroll 1") for (int i = 0; i < QUADS * QUAD; ++i) {
    const i64 index = start + i / QUAD * STRIDE + i % QUAD;
    if (!tile.holds(index)) continue;
    Elements<1> element;
    element.load(buffers, index, tile.shift);
    element.update(c);
    element.store(buffers, index, tile.shift);
  }
}
