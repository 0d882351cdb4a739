// The last step of each of rowwise/layer_norm.cu's passes, with the result written only in FP8, as fp8/cast.cuh
// describes. Once a row's sums are known, that step needs no other element.
#include <common/random.cuh>
#include <fp8/cast.cuh>

// (x - mean) / deviation * gamma + beta
struct Normed : Plain {
  const float2* statistics;
  const T *gamma, *beta;
  struct Held : Plain::Held { float2 statistics[SQUARE]; Chunk gamma, beta; };

  template <class Format>
  DEVICE int guess_exponent() const { return sampled_exponent<Format>(*this); }

  DEVICE void start(Held& held, int row, int column) const {
    if (gamma) held.gamma = chunk_of(gamma, 0, column).widen();
    UNROLL for (int j = 0; j < CHUNK && !gamma; ++j) held.gamma[j] = 1.f;
    held.beta = beta ? chunk_of(beta, 0, column).widen() : Chunk{};
  }
  DEVICE void read(Held& held, int i, int row, int column) const {
    held.x[i] = chunk_of(x, row, column);
    if (row < rows) held.statistics[i] = statistics[row];
  }
  DEVICE Chunk value(Held& held, int i, int row, int column) const {
    const auto [mean, reciprocal] = held.statistics[i];
    Chunk chunk = held.x[i].widen();
    UNROLL for (int j = 0; j < CHUNK; ++j) chunk[j] = (chunk[j] - mean) * reciprocal * held.gamma[j] + held.beta[j];
    return chunk;
  }
};

struct Dropped : Plain {
  Dropout dropout;

  DEVICE Chunk value(Held& held, int i, int row, int column) const {
    Chunk chunk = held.x[i].widen();
    dropout.apply(chunk, chunk_index(row, column));
    return chunk;
  }
};

KERNEL(THREADS, RESIDENT)
cast_normed(const T* total, const float2* statistics, const T* gamma, const T* beta, CAST_PARAMETERS) {
  cast<false>(Normed{{total, int(rows), int(width), int(width)}, statistics, gamma, beta}, CAST_ARGUMENTS);
}

KERNEL(THREADS, RESIDENT) cast_dropped(const T* d_total, const u64* seed, i64 site, float rate, CAST_PARAMETERS) {
  cast<true>(Dropped{{d_total, int(rows), int(width), int(width)}, Dropout(seed, site, rate)}, CAST_ARGUMENTS);
}
