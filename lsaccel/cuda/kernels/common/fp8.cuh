// The instructions behind FP8 casts, which need sm_89. The CPU emulator in the tests supplies its own version.
#pragma once

#include <common/common.cuh>

// Four floats as FP8 bytes, the first in the lowest, rounded to nearest even and saturating.
#define ROUND_FOUR(FORMAT)                                                                                          \
  u32 word;                                                                                                         \
  asm("{ .reg .b16 low, high; cvt.rn.satfinite." FORMAT "x2.f32 low, %2, %1;"                                       \
      "cvt.rn.satfinite." FORMAT "x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"                                  \
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));                                                               \
  return word
DEVICE u32 round_to_e4m3(float a, float b, float c, float d) { ROUND_FOUR("e4m3"); }
DEVICE u32 round_to_e5m2(float a, float b, float c, float d) { ROUND_FOUR("e5m2"); }
#undef ROUND_FOUR

// `fmaxf` would hide a NaN.
DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// Each hexadecimal digit of `selector` picks one of the eight bytes of (high, low).
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }
