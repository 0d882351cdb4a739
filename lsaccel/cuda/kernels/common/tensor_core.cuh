// The instructions of sm_75 and later that tensor-core kernels need. The CPU emulator in the tests
// supplies its own version of this header. All 32 lanes must take part in those on matrices, and in `warp_*`.
//
// In an 8 x 8 matrix of 16-bit elements, a lane's word is row lane / 4, columns 2 * (lane % 4) and the next.
#pragma once

#include <common/common.cuh>

// Four 8 x 8 matrices. As a 16 x 16 operand: top left, bottom left, top right, bottom right.
struct Fragment { u32 words[4]; };

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Lane i names row i % 8 of matrix i / 8: 16 aligned bytes of shared memory.
DEVICE Fragment load_matrices(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

DEVICE Fragment load_matrices_transposed(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

DEVICE u32 transpose_matrix(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// c [16, 8] += a [16, 16] times the transpose of (b0 | b1) [8, 16]. c[0], c[1] lie where a lane's word
// does, and c[2], c[3] eight rows below.
template <class E> DEVICE void multiply_add(float (&c)[4], const Fragment& a, u32 b0, u32 b1);

#if __CUDA_ARCH__ >= 800

#define DEFINE_MULTIPLY_ADD(E, name)                                                              \
  template <> DEVICE void multiply_add<E>(float (&c)[4], const Fragment& a, u32 b0, u32 b1) {     \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                 \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1)); \
  }
DEFINE_MULTIPLY_ADD(__half, "f16")
DEFINE_MULTIPLY_ADD(__nv_bfloat16, "bf16")

// The same for floats, of which the top 19 bits count: a is [16, 8], and (b0 | b1) is [8, 8]. Each matrix of a
// fragment is 8 x 4, and a lane's word is row lane / 4, column lane % 4.
DEVICE void multiply_add_tf32(float (&c)[4], const Fragment& a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1));
}

// Starts a copy of 16 aligned bytes if `wanted`. Its own thread may read them after `wait_for_copies`.
DEVICE void copy_async(void* shared, const void* global, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::
               "r"(shared_address(shared)), "l"(global), "r"(int(wanted))
               : "memory");
}

// The same, but what is not `wanted` becomes zeros, and `global` is then not read.
DEVICE void copy_async_or_clear(void* shared, const void* global, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(wanted ? 16 : 0)
               : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// For pipelines: a commit groups the copies started since the last one, and a wait leaves the latest PENDING groups.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_commits() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

DEVICE int warp_min(int value) { return __reduce_min_sync(0xffffffffu, value); }
DEVICE int warp_max(int value) { return __reduce_max_sync(0xffffffffu, value); }
DEVICE u32 warp_or(u32 value) { return __reduce_or_sync(0xffffffffu, value); }

#else  // sm_75 has products half as deep and none in bf16, no copies in the background and no reductions

template <> DEVICE void multiply_add<__half>(float (&c)[4], const Fragment& a, u32 b0, u32 b1) {
  UNROLL for (int half = 0; half < 2; ++half) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a.words[2 * half]), "r"(a.words[2 * half + 1]), "r"(half ? b1 : b0));
  }
}

// The load is marked read-only, so that the compiler may start several before the first store.
DEVICE void copy_async(void* shared, const void* global, bool wanted) {
  uint4 bytes = {};
  if (wanted) bytes = __ldg(static_cast<const uint4*>(global));
  if (wanted) *static_cast<uint4*>(shared) = bytes;
}

DEVICE void wait_for_copies() {}

template <class V, class Op>
DEVICE V fold_warp(V value, Op op) {
  UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) value = op(value, shuffle_xor(value, distance));
  return value;
}

DEVICE int warp_min(int value) { return fold_warp(value, [](int a, int b) { return min(a, b); }); }
DEVICE int warp_max(int value) { return fold_warp(value, [](int a, int b) { return max(a, b); }); }
DEVICE u32 warp_or(u32 value) { return fold_warp(value, [](u32 a, u32 b) { return a | b; }); }

#endif
