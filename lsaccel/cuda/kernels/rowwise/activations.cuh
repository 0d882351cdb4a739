// The function that ACTIVATION names, and its slope.
#pragma once

#include <common/common.cuh>

enum Activation { RELU, GELU, GELU_TANH, SILU, TANH, RELU_SQUARED, LINEAR };

struct Activated { float value, slope; };

DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * x)); }

// In 16 bits erff would cost more than the memory traffic, so the normal distribution's tail comes from
// Abramowitz and Stegun's 26.2.17, which is within 7.5e-8.
DEVICE Activated gelu(float x) {
  const float bell = fast_exp2(-0.5f * LOG2_E * x * x), bend = x * 0.3989422804014327f * bell;
  if constexpr (sizeof(T) == 4) {
    const float below = 0.5f + 0.5f * erff(x * 0.7071067811865476f);
    return {x * below, below + bend};
  } else {
    const float t = fast_reciprocal(1.f + 0.2316419f * fabsf(x));
    const float series = 0.12741480f + t * (-0.14224837f + t * (0.71070687f + t * (-0.72657601f + t * 0.53070271f)));
    const float tail = bell * t * series;
    return {fmaxf(x, 0.f) - fabsf(x) * tail, (x < 0.f ? tail : 1.f - tail) + bend};
  }
}

DEVICE Activated activate(float x) {
  if constexpr (ACTIVATION == GELU) {
    return gelu(x);
  } else if constexpr (ACTIVATION == GELU_TANH) {
    constexpr float A = 2 * 0.7978845608028654f, B = 0.044715f;  // (1 + tanh(u)) / 2 = sigmoid(2u)
    const float s = sigmoid(A * x * (1.f + B * x * x));
    return {x * s, s + x * s * (1.f - s) * A * (1.f + 3 * B * x * x)};
  } else if constexpr (ACTIVATION == SILU) {
    const float s = sigmoid(x);
    return {x * s, s * (1.f + x * (1.f - s))};
  } else if constexpr (ACTIVATION == TANH) {
    const float t = tanhf(x);
    return {t, 1.f - t * t};
  } else if constexpr (ACTIVATION == LINEAR) {
    return {x, 1.f};
  } else {
    const float positive = x < 0.f ? 0.f : x;  // keeps a NaN, which fmaxf would hide
    if (ACTIVATION == RELU) return {positive, x > 0.f ? 1.f : 0.f};
    return {positive * positive, 2.f * positive};
  }
}
