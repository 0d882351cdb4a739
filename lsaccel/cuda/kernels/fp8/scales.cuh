// The two FP8 formats, and the arithmetic of scales, which are powers of two.
#pragma once

#include <common/fp8.cuh>

using u8 = unsigned char;

constexpr int LOWEST_SCALE = -100;  // an exponent

// GUESSED and MEASURED are the exponents to which a sample's and a whole tensor's largest magnitude are scaled.
struct E4M3 {
  static constexpr float LARGEST = 448.f;
  static constexpr int GUESSED = 2, MEASURED = 7;
  static DEVICE u32 round(float a, float b, float c, float d) { return round_to_e4m3(a, b, c, d); }
};
struct E5M2 {
  static constexpr float LARGEST = 57344.f;
  static constexpr int GUESSED = 4, MEASURED = 14;
  static DEVICE u32 round(float a, float b, float c, float d) { return round_to_e5m2(a, b, c, d); }
};

struct MaxOrNan { DEVICE float operator()(float a, float b) const { return max_or_nan(a, b); } };

DEVICE float largest_of(const Chunk& chunk, float largest) {
  UNROLL for (int i = 0; i < CHUNK; ++i) largest = max_or_nan(largest, fabsf(chunk[i]));
  return largest;
}

DEVICE bool is_finite(float magnitude) { return magnitude <= -LOWEST; }
DEVICE float power_of_two(int exponent) { return float_from_bits(u32(exponent + 127) << 23); }
DEVICE int exponent_for(float largest, int scaled) {
  return max(int(__float_as_uint(largest) >> 23 & 0xff) - 127 - scaled, LOWEST_SCALE);
}

// The scale's exponent once the largest magnitude is known. Below 1 that would leave too little range beneath it.
template <class Format>
DEVICE int settle(int guessed, float largest) {
  const float scaled = largest * power_of_two(-guessed);
  const bool stands = (scaled >= 1.f && scaled <= Format::LARGEST) || largest == 0.f || !is_finite(largest);
  return stands ? guessed : exponent_for(largest, Format::MEASURED);
}

// After an element that is not finite, the whole product is to be NaN.
DEVICE float scale_for(int exponent, float largest) { return is_finite(largest) ? power_of_two(exponent) : not_a_number(); }
