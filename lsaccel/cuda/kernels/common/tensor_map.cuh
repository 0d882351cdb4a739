// Hopper's copy engine, which moves a box of a matrix between global and shared memory, and clusters of two blocks
// that share such copies. The CPU emulator in the tests supplies its own version of this header.
#pragma once

#include <common/warpgroup.cuh>

// The driver's description of a matrix of 16-bit elements. A box has 64 columns, and lies in shared memory as a
// SwizzledMatrix. What is outside the matrix reads as zero, and is not written.
struct alignas(64) TensorMap { u64 words[16]; };
#define TENSOR_MAP const __grid_constant__ TensorMap

// Blocks 2i and 2i + 1 along x run together, as a pair.
#define IN_PAIRS __cluster_dims__(2, 1, 1)

// A barrier for both blocks, after which each may use the other's PhaseBarriers.
DEVICE void sync_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// One arrival of the whole warp, at this barrier in each block of the pair.
DEVICE void arrive_in_pair(PhaseBarrier& barrier) {
  asm volatile("{ .reg .pred p; .reg .b32 address; setp.lt.u32 p, %1, 2; @p mapa.shared::cluster.u32 address, %0, %1;"
               "@p mbarrier.arrive.shared::cluster.b64 _, [address]; }" ::
               "r"(shared_address(&barrier)), "r"(threadIdx.x % WARP)
               : "memory");
}

// The functions below are for one thread.

// An arrival, after which the phase also waits for boxes of that many bytes.
DEVICE void expect_bytes(PhaseBarrier& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

DEVICE void load_box(void* shared, const TensorMap& map, int row, int column, PhaseBarrier& barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::
               "r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
               : "memory");
}

// Both blocks call this. Block `reader` of the pair reads the box, and both receive it.
DEVICE void load_box_for_pair(void* shared, const TensorMap& map, int row, int column, PhaseBarrier& barrier, int reader) {
  if (blockIdx.x % 2 != reader) return;
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;" ::
               "r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(short(3))
               : "memory");
}

// Starts a store. Threads that wrote the box must first call `show_writes_to_products`.
DEVICE void store_box(const void* shared, const TensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0]; cp.async.bulk.commit_group;" ::
               "r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row)
               : "memory");
}

// Waits until all but the thread's latest PENDING stores have read their shared memory.
template <int PENDING>
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }
