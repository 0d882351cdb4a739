// Settles the E4M3 copies of weights that Adam wrote with the scales of the update before. Afterwards each has the
// bytes and the scale that fp8/cast.cuh would give it, so no result depends on earlier updates.
//
// The weights are STORED in one type, and the products read them in T. The two differ under autocast.
// blockIdx.y is the matrix. Usually its copy stands, and neither launch reads more than a sample.
#include <fp8/cast.cuh>

constexpr float STANDS = 1000.f;  // in the place of an exponent

DEVICE Chunk as_products_read(const Packed<STORED>& weights) { return narrow<T>(weights.widen()).widen(); }

// As much of a Source as a sample needs.
struct Sampled {
  const STORED* weights;
  int rows, width;
  using Held = Packed<STORED>;

  DEVICE void read(Held& held, int i, int row, int column) const {
    held = load<true>(weights + i64(row) * width, column, width);
  }
  DEVICE void start(Held& held, int row, int column) const {}
  DEVICE Chunk value(Held& held, int i, int row, int column) const { return as_products_read(held); }
};

struct Matrix {
  i64 start, first_byte, outputs, inputs;

  template <class Visit>
  DEVICE void for_each_chunk(const STORED* weights, Visit visit) const {
    constexpr int IN_FLIGHT = 4;
    const i64 size = outputs * inputs, step = gridDim.x * THREADS * CHUNK;
    for (i64 first = (blockIdx.x * THREADS + threadIdx.x) * CHUNK; first < size; first += IN_FLIGHT * step) {
      Packed<STORED> chunks[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) chunks[i] = load<true>(weights + start, first + i * step, size);
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
        if (first + i * step < size) visit(as_products_read(chunks[i]), first + i * step);
      }
    }
  }
};

// notes is [matrices, 1 + gridDim.x]: the guessed exponent, then each block's largest magnitude.
KERNEL(THREADS) measure_weights(const STORED* weights, const Matrix* matrices, const AlignedScale* scales,
                                const int* stale, float* notes) {
  const Matrix matrix = matrices[blockIdx.y];
  const Sampled source = {weights + matrix.start, int(matrix.outputs), int(matrix.inputs)};
  const int guessed = sampled_exponent<E4M3>(source);
  // A sample of zeros says nothing of how small the other elements are.
  const bool stands = !stale[blockIdx.y] && scales[blockIdx.y].value == power_of_two(guessed) && guessed > LOWEST_SCALE;
  float largest[1] = {};
  if (!stands) {
    __shared__ float scratch[THREADS / WARP];
    matrix.for_each_chunk(weights, [&](const Chunk& chunk, i64) { largest[0] = largest_of(chunk, largest[0]); });
    group_reduce<THREADS>(largest, MaxOrNan(), scratch);
  }
  notes += blockIdx.y * (1 + gridDim.x);
  if (threadIdx.x == 0) notes[1 + blockIdx.x] = largest[0];
  if (threadIdx.x == 0 && blockIdx.x == 0) notes[0] = stands ? STANDS : guessed;
}

KERNEL(THREADS) recast_weights(const STORED* weights, const Matrix* matrices, const float* notes, u8* bytes,
                               AlignedScale* scales, int* stale) {
  notes += blockIdx.y * (1 + gridDim.x);
  if (notes[0] == STANDS) return;
  float largest = 0.f;
  for (int block = 0; block < gridDim.x; ++block) largest = max_or_nan(largest, notes[1 + block]);
  const int exponent = settle<E4M3>(int(notes[0]), largest);
  if (threadIdx.x == 0 && blockIdx.x == 0) {
    scales[blockIdx.y].value = scale_for(exponent, largest);
    stale[blockIdx.y] = 0;
  }
  const Matrix matrix = matrices[blockIdx.y];
  matrix.for_each_chunk(weights, [&](Chunk chunk, i64 index) {
    UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] *= power_of_two(-exponent);
    const u32 low = E4M3::round(chunk[0], chunk[1], chunk[2], chunk[3]);
    store_bytes(bytes + matrix.first_byte + index, 0, 0, 0, low, E4M3::round(chunk[4], chunk[5], chunk[6], chunk[7]));
  });
}
