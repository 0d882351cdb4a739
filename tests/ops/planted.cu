// out[i] = in[i] + the sum of its block's 128 inputs, with the fault that FAULT names planted in it.
#include <common/warpgroup.cuh>

enum { NONE, MISSING_BARRIER, WRITE_OVERRUN, READ_OVERRUN, SHARED_OVERRUN, MISALIGNED, WRITES_INPUT, SKIPS_OUTPUT,
       UNSET_SHARED, SPLIT_WARP, MISSING_ARRIVAL };

KERNEL(128) planted(const float* in, float* out, i64 count) {
  __shared__ float sums[5];
  float* staged = reinterpret_cast<float*>(dynamic_shared());
  const i64 i = blockIdx.x * 128 + threadIdx.x;
  const float value = i < count + 4 * (FAULT == READ_OVERRUN) ? in[i] : 0.f;
  staged[threadIdx.x + (FAULT == SHARED_OVERRUN)] = value;
  if (FAULT == MISALIGNED) staged[threadIdx.x] = load<true>(in + 1, 0, 8).widen()[0];
  if (FAULT == WRITES_INPUT) const_cast<float*>(in)[0] = 0.f;
  if (FAULT == SPLIT_WARP && threadIdx.x == 0) __syncthreads();
  if (FAULT == MISSING_ARRIVAL) {
    __shared__ PhaseBarrier barrier;
    if (threadIdx.x == 0) barrier.initialize(5);
    __syncthreads();
    barrier.arrive(), barrier.wait(0);
  }
  const float sum = warp_reduce(value, Sum());
  if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = sum;
  if (FAULT != MISSING_BARRIER) __syncthreads();
  const float total = sums[0] + sums[1] + sums[2] + sums[3] + (FAULT == UNSET_SHARED ? sums[4] : 0.f);
  if (i < count + (FAULT == WRITE_OVERRUN) - (FAULT == SKIPS_OUTPUT)) out[i] = staged[threadIdx.x] + total;
}

KERNEL(128) convert(const float* in, T* narrowed, const T* bits, float* widened) {
  const i64 i = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 128 + threadIdx.x;
  narrowed[i] = from_float<T>(in[i]);
  widened[i] = to_float(bits[i]);
}
