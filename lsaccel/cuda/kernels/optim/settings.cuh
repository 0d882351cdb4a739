// What every update rule is told: its group's settings, and what adam_coefficients decided for each parameter.
#pragma once

#include <common/common.cuh>

// These two mirror the named tuples in ops/adam.py.
struct Settings {
  double learning_rate, beta1, beta2, epsilon, corrected_epsilon, l2, weight_decay;
  double gradient_scale, max_norm, clip_epsilon;
};
template <class F>
struct alignas(16) Coefficients {
  F active, scale, l2, beta1, gain1, beta2, gain2, epsilon, step_size, decay;
};
