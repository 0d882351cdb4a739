// Everything that is not plain C++: inline PTX and warp intrinsics. The CPU emulator in the tests
// supplies its own version of this one header, so no other file may use them directly.
#pragma once

#define DEVICE __device__ __forceinline__

// The block's dynamic shared memory, aligned to 16 bytes.
DEVICE unsigned char* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

// All 32 lanes must take part in these.
template <class V>
DEVICE V shuffle_xor(V value, int lane_mask) { return __shfl_xor_sync(0xffffffffu, value, lane_mask); }
template <class V>
DEVICE V shuffle(V value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }
DEVICE unsigned ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }
DEVICE void sync_warp() { __syncwarp(); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

// One 16-byte store to global memory. The compiler sometimes splits a plain assignment into four.
DEVICE void store_vector(uint4* address, uint4 value) { __stwb(address, value); }

// Asks for whole 16-byte units to be brought into the L2 cache, on cards that can do it in bulk.
DEVICE void prefetch(const void* global, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}
