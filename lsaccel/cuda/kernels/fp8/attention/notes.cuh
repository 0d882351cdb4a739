// What the launches that write one result of attention in FP8 tell each other.
#pragma once

#include <fp8/scales.cuh>

struct Notes {
  float guessed;  // the scale's exponent
  float largest;  // magnitude
  float unused[2];  // a kernel's arguments are aligned to 16 bytes
};
