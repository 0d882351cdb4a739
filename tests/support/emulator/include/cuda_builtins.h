// What NVRTC predefines, for g++.
#pragma once

#include <scheduler.h>

#define __global__ inline  // only the entry point in use is compiled
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __constant__ const
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

using size_t = decltype(sizeof(0));
constexpr int warpSize = 32;

#define EMULATOR_VECTORS(name, type)                                                   \
  struct alignas(2 * sizeof(type)) name##2 { type x, y; };                             \
  struct alignas(4 * sizeof(type)) name##4 { type x, y, z, w; };                       \
  inline name##2 make_##name##2(type x, type y) { return {x, y}; }                     \
  inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(uchar, unsigned char)

#pragma GCC visibility push(default)
extern "C" {
void *memcpy(void*, const void*, size_t), *memset(void*, int, size_t);
int printf(const char*, ...);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), sqrtf(float), tanhf(float),
    erff(float), erfcf(float), sinf(float), cosf(float), fabsf(float), floorf(float), ceilf(float), rintf(float),
    roundf(float), truncf(float), fmaxf(float, float), fminf(float, float), powf(float, float),
    copysignf(float, float), fmaf(float, float, float);
double exp(double), expm1(double), log(double), log1p(double), sqrt(double), sin(double), cos(double), fabs(double),
    floor(double), fmax(double, double), fmin(double, double), pow(double, double), fma(double, double, double);
void sincosf(float, float*, float*);
}
#pragma GCC visibility pop

inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline double rsqrt(double x) { return 1. / sqrt(x); }
inline float normcdff(float x) { return 0.5f * erfcf(-x * 0.70710678f); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1.f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned x) { return x ? 1 + __popc(x & (x - 1)) : 0; }  // the built-in needs libgcc
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

// The same overloads as CUDA's, so that a mix of int and i64 is ambiguous here too.
#define EMULATOR_MIN_MAX(result, left, right)                 \
  inline result min(left a, right b) { return a < b ? a : b; } \
  inline result max(left a, right b) { return a > b ? a : b; }
EMULATOR_MIN_MAX(int, int, int)
EMULATOR_MIN_MAX(unsigned, unsigned, unsigned)
EMULATOR_MIN_MAX(unsigned, unsigned, int)
EMULATOR_MIN_MAX(unsigned, int, unsigned)
EMULATOR_MIN_MAX(long long, long long, long long)
EMULATOR_MIN_MAX(unsigned long long, unsigned long long, unsigned long long)
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

inline void __syncthreads() { emulator::block_barrier(); }
inline int __syncthreads_count(int vote) { return emulator::block_barrier_count(vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __trap() { emulator::fail("__trap"); }

template <class Value> Value __ldg(const Value* address) { return *address; }
template <class Value> Value __ldcg(const Value* address) { return *address; }
template <class Value> Value __ldcs(const Value* address) { return *address; }
template <class Value> void __stcs(Value* address, Value value) { *address = value; }

// Integers only: a floating-point atomic would make the order of a sum vary between runs.
#define EMULATOR_ATOMIC(name, type, result) \
  inline type name(type* address, type value) { const type old = *address; *address = result; return old; }
#define EMULATOR_ATOMICS(type)                        \
  EMULATOR_ATOMIC(atomicAdd, type, old + value)       \
  EMULATOR_ATOMIC(atomicMin, type, min(old, value))   \
  EMULATOR_ATOMIC(atomicMax, type, max(old, value))   \
  EMULATOR_ATOMIC(atomicOr, type, old | value)        \
  EMULATOR_ATOMIC(atomicAnd, type, old & value)       \
  EMULATOR_ATOMIC(atomicExch, type, value)
EMULATOR_ATOMICS(int)
EMULATOR_ATOMICS(unsigned)
EMULATOR_ATOMICS(unsigned long long)
EMULATOR_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
