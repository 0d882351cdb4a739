// Hopper's own instructions: matrix products by a warpgroup of four warps, which run in the background, and
// barriers in shared memory. A kernel that includes this header is compiled for sm_90a. The CPU emulator in the
// tests supplies its own version.
#pragma once

#include <common/tensor_core.cuh>

// A matrix in shared memory with rows of 128 bytes, aligned to 1,024 bytes. To spread columns over the banks,
// the 16-byte chunk c of row r lies at position c ^ (r % 8).
struct SwizzledMatrix {
  u32 units;  // its address, in units of 16 bytes

  static DEVICE SwizzledMatrix at(const void* shared) { return {shared_address(shared) / 16}; }
  DEVICE SwizzledMatrix from(int row, int chunk) const { return {units + 8 * row + chunk}; }

  // The other fields say that groups of eight rows are 1,024 bytes apart, and how they are swizzled.
  DEVICE u64 descriptor() const { return u64(0x40000040u) << 32 | units; }
  // For a matrix whose further 64 columns each follow after 64 rows. In a cluster, an address also names its block.
  DEVICE u64 wide_descriptor() const { return SwizzledMatrix{units % 0x4000 | 0x02000000u}.descriptor(); }
};

// Starts c [64, 64] = a [64, 16] times b, plus c if `accumulate`. Each warp holds 16 rows of c and a, laid out as
// for `multiply_add`. b is 16 rows of 64, or with TRANSPOSED 64 rows of 16.
template <class E, bool TRANSPOSED>
DEVICE void start_product(float (&c)[8][4], const Fragment& a, SwizzledMatrix b, bool accumulate);

#define TILE_OPERANDS(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define DEFINE_START_PRODUCT(E, name, TRANSPOSED, by_rows)                                                       \
  template <>                                                                                                    \
  DEVICE void start_product<E, TRANSPOSED>(float (&c)[8][4], const Fragment& a, SwizzledMatrix b, bool accumulate) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;"                                                        \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." name "." name                                     \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                     \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"              \
                 "{%32, %33, %34, %35}, %36, p, 1, 1, " by_rows "; }"                                            \
                 : TILE_OPERANDS(0), TILE_OPERANDS(1), TILE_OPERANDS(2), TILE_OPERANDS(3), TILE_OPERANDS(4),     \
                   TILE_OPERANDS(5), TILE_OPERANDS(6), TILE_OPERANDS(7)                                          \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b.descriptor()),      \
                   "r"(int(accumulate)));                                                                        \
  }
DEFINE_START_PRODUCT(__half, "f16", true, "0")
DEFINE_START_PRODUCT(__half, "f16", false, "1")
DEFINE_START_PRODUCT(__nv_bfloat16, "bf16", true, "0")
DEFINE_START_PRODUCT(__nv_bfloat16, "bf16", false, "1")

// The same for c [64, 256], with both factors in shared memory. Each has its 16 terms of the sum side by side in a
// row, or with TERMS_DOWN one below the other. With a in FP8, b is in E4M3, and each has 32 terms side by side.
#define FOUR_TILES(i) TILE_OPERANDS(i), TILE_OPERANDS(i + 1), TILE_OPERANDS(i + 2), TILE_OPERANDS(i + 3)
#define START_WIDE_PRODUCT(types, layouts) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256" types \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
                 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, " \
                 "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
                 "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
                 "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
                 "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}," \
                 " %128, %129, p, 1, 1" layouts "; }" \
                 : FOUR_TILES(0), FOUR_TILES(4), FOUR_TILES(8), FOUR_TILES(12), FOUR_TILES(16), FOUR_TILES(20), \
                   FOUR_TILES(24), FOUR_TILES(28) \
                 : "l"(a.wide_descriptor()), "l"(b.wide_descriptor()), "r"(int(accumulate)), \
                   "n"(int(A_TERMS_DOWN)), "n"(int(B_TERMS_DOWN)))

struct E4M3;
struct E5M2;

template <class A, bool A_TERMS_DOWN, bool B_TERMS_DOWN>
DEVICE void start_wide_product(float (&c)[32][4], SwizzledMatrix a, SwizzledMatrix b, bool accumulate) {
  if constexpr (IS_SAME<A, __half>) START_WIDE_PRODUCT("k16.f32.f16.f16", ", %131, %132");
  if constexpr (IS_SAME<A, __nv_bfloat16>) START_WIDE_PRODUCT("k16.f32.bf16.bf16", ", %131, %132");
  if constexpr (IS_SAME<A, E4M3>) START_WIDE_PRODUCT("k32.f32.e4m3.e4m3", "");
  if constexpr (IS_SAME<A, E5M2>) START_WIDE_PRODUCT("k32.f32.e5m2.e4m3", "");
}

// Products start in batches. Their registers and b must be left alone until their batch has been waited for.
DEVICE void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_RUNNING>
DEVICE void wait_for_batches() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }

// Keeps the compiler from moving work on a register across the calls above.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// `pack` after a ReLU, which keeps a NaN.
template <class E>
DEVICE u32 pack_relu(float x, float y) {
  u32 word;
  if constexpr (IS_SAME<E, __half>) asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  if constexpr (!IS_SAME<E, __half>) asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  return word;
}

// Each half becomes 1 if it is above zero, and else 0.
DEVICE u32 positive_halves(u32 word) {
  asm("min.relu.s16x2 %0, %0, %1;" : "+r"(word) : "r"(0x10001));
  return word;
}

// Each half becomes 1 if it is below that of `limits`, and else 0. Both are unsigned.
DEVICE u32 halves_below(u32 word, u32 limits) {
  asm("min.u16x2 %0, %0, %1; sub.u32 %0, %1, %0; min.u16x2 %0, %0, %2;" : "+r"(word) : "r"(limits), "r"(0x10001));
  return word;
}

// The reverse of `load_matrices`.
DEVICE void store_matrices(void* row, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::
               "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3]), "r"(shared_address(row))
               : "memory");
}

// Lets products, and the copy engine, read what threads have written to shared memory.
DEVICE void show_writes_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warpgroup gives up registers, or waits to take those that others gave up.
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Like `copy_async`, but writes zeros unless `wanted`.
DEVICE void copy_or_clear_async(void* shared, const void* global, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// A barrier in shared memory. A phase ends after `arrivals` arrivals.
struct PhaseBarrier {
  u64 state;

  DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // One arrival for the whole warp, after all that its lanes have done.
  DEVICE void arrive() {
    sync_warp();
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::
                 "r"(shared_address(this))
                 : "memory");
  }

  // Arrives once this thread's copies so far are done, without waiting for them.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The whole warp waits for the end of a phase, which must be the current one or the one before. Phase -1 has ended.
  DEVICE void wait(u32 phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::
                 "r"(shared_address(this)), "r"(phase % 2)
                 : "memory");
  }
};
