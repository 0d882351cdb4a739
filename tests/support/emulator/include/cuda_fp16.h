// Storage and conversions only: kernels do their arithmetic in fp32.
#pragma once

struct __half { unsigned short bits; };
struct alignas(4) __half2 { __half x, y; };

inline float __half2float(__half value) { return emulator::half_to_float(value.bits); }
inline __half __float2half_rn(float value) { return {emulator::float_to_half(value)}; }
inline __half __float2half(float value) { return __float2half_rn(value); }
inline __half2 __floats2half2_rn(float x, float y) { return {__float2half_rn(x), __float2half_rn(y)}; }
inline float2 __half22float2(__half2 pair) { return {__half2float(pair.x), __half2float(pair.y)}; }
