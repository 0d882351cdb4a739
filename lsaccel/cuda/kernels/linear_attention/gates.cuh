// From a gate to its decay.
#pragma once

#include <common/common.cuh>

constexpr float STRONGEST_DECAY = -40.f;  // in base 2; as good as zero, and it keeps the sums finite and precise

// `gate` is the log-decay itself, or with a `gate_scale` it stands for gate_scale * logsigmoid(gate).
DEVICE float log2_decay_of(float gate, float gate_scale) {
  if (gate_scale != 0.f) {
    gate = gate_scale * ((gate > 0.f ? 0.f : gate) - __logf(1.f + fast_exp2(-fabsf(gate) * LOG2_E)));
  }
  return gate * LOG2_E < STRONGEST_DECAY ? STRONGEST_DECAY : gate * LOG2_E;
}

DEVICE float log_decay_slope(float gate, float gate_scale) {
  return gate_scale == 0.f ? 1.f : gate_scale * fast_reciprocal(1.f + fast_exp2(gate * LOG2_E));
}
