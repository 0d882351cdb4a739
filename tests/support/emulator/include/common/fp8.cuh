// The emulator's version of lsaccel/cuda/kernels/common/fp8.cuh.
#pragma once

#include <common/common.cuh>

template <int MANTISSA, int LOWEST_EXPONENT, int LARGEST>
DEVICE u32 round_to_fp8(float a, float b, float c, float d) {
  const auto byte = [](float x) -> u32 {
    if (isnan(x)) return 0x7f;
    const float size = fminf(fabsf(x), LARGEST);
    const int exponent = max((__float_as_int(size) >> 23) - 127, LOWEST_EXPONENT);
    const int steps = int(rintf(size * __int_as_float((MANTISSA - exponent + 127) << 23)));
    return (__float_as_uint(x) >> 31 << 7) | (((exponent - LOWEST_EXPONENT) << MANTISSA) + steps);
  };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}
DEVICE u32 round_to_e4m3(float a, float b, float c, float d) { return round_to_fp8<3, -6, 448>(a, b, c, d); }
DEVICE u32 round_to_e5m2(float a, float b, float c, float d) { return round_to_fp8<2, -14, 57344>(a, b, c, d); }

DEVICE float max_or_nan(float a, float b) { return isnan(a) || isnan(b) ? not_a_number() : fmaxf(a, b); }

DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
