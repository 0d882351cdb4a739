// Gives one scale to a matrix in E5M2, of which each of `layers` launches of attention wrote `width` columns. They all
// had the same guess, so usually there is nothing to do. Scales are powers of two, so only the smallest elements round.
#include <fp8/attention/notes.cuh>

constexpr int THREADS = 256;

// E5M2 is the upper byte of a half.
DEVICE void rescale(u32& word, float factor) {
  const u32 low = pick_bytes(word, 0, 0x1404), high = pick_bytes(word, 0, 0x3424);
  word = E5M2::round(unpack<__half>(low, 0) * factor, unpack<__half>(low, 1) * factor, unpack<__half>(high, 0) * factor,
                     unpack<__half>(high, 1) * factor);
}

KERNEL(THREADS)
align_scales(const Notes* notes, u32* by_rows, u32* by_columns, float* scale, i64 layers, i64 rows, i64 width,
             i64 pitch) {
  float largest = 0.f;
  for (int layer = 0; layer < layers; ++layer) largest = max_or_nan(largest, notes[layer].largest);
  const int guessed = int(notes->guessed), exponent = settle<E5M2>(guessed, largest);
  const i64 thread = blockIdx.x * THREADS + threadIdx.x, words = width / 4;
  if (thread == 0) *scale = scale_for(exponent, largest);
  for (int layer = 0; layer < layers; ++layer) {
    const int shift = settle<E5M2>(guessed, notes[layer].largest) - exponent;
    if (shift >= 0) continue;  // it is above zero only for a layer of zeros, or if the scale is NaN
    const float factor = power_of_two(max(shift, LOWEST_SCALE));
    for (i64 i = thread; i < pitch * words; i += gridDim.x * THREADS) {
      if (i / words < rows) rescale(by_rows[(i / words * layers + layer) * words + i % words], factor);
      rescale(by_columns[layer * pitch * words + i], factor);
    }
  }
}
