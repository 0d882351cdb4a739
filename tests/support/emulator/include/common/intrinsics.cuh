// The emulator's version of lsaccel/cuda/kernels/common/intrinsics.cuh.
#pragma once

#define DEVICE inline

DEVICE unsigned char* dynamic_shared() { return emulator::shared_memory; }

template <class V>
DEVICE V shuffle(V value, int lane) { return emulator::warp_exchange(value)[lane & 31]; }
template <class V>
DEVICE V shuffle_xor(V value, int lane_mask) { return shuffle(value, emulator::lane() ^ lane_mask); }
DEVICE unsigned ballot(bool vote) {
  const unsigned* votes = emulator::warp_exchange(unsigned(vote));
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= (votes[lane] & 1) << lane;
  return lanes;
}
DEVICE void sync_warp() { emulator::warp_barrier(); }

DEVICE float fast_exp2(float x) { return x < -126.f ? 0.f : exp2f(x); }

// The hardware multiplies by a reciprocal, which is flushed to zero for a huge divisor.
DEVICE float fast_divide(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0.f : a / b; }
DEVICE float fast_reciprocal(float x) { return fast_divide(1.f, x); }

DEVICE void store_vector(uint4* address, uint4 value) { *address = value; }

DEVICE void prefetch(const void* global, unsigned bytes) {
  if ((reinterpret_cast<size_t>(global) | bytes) % 16) emulator::fail("misaligned prefetch");
  static_cast<const volatile char*>(global)[0], static_cast<const volatile char*>(global)[bytes - 1];
}
