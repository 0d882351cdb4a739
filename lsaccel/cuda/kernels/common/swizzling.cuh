// Plain C++ that kernels for Hopper share.
#pragma once

#include <common/warpgroup.cuh>

// The 16 bytes at a row and a chunk of a SwizzledMatrix.
template <class E>
DEVICE E* swizzled(E* matrix, int row, int chunk) { return matrix + (8 * row + (chunk ^ row % 8)) * (16 / int(sizeof(E))); }

// The block's dynamic shared memory, from its first multiple of 1,024 bytes.
template <class Layout>
DEVICE Layout& aligned_shared() {
  return *reinterpret_cast<Layout*>(dynamic_shared() + (-shared_address(dynamic_shared()) & 1023));
}

// The compiler knows that a shuffle's result is the same in all lanes, and keeps it in a scalar register.
DEVICE int warp_index() { return shuffle(int(threadIdx.x / WARP), 0); }
