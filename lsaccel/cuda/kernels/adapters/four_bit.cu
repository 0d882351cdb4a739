// weight[i] = code[nibble i] * scale[i / block], for `count` elements in bitsandbytes' format: two to a byte, the
// first in the high half. Under double quantisation a scale is itself a byte:
//
//   scale[b] = scale_code[coded_scales[b]] * scales[b / group] + offset
//
// `block` and `group` are powers of two, given as shifts. A block takes THREADS * ITEMS consecutive chunks.
#include <common/common.cuh>

KERNEL(THREADS) unpack_four_bit(const unsigned char* packed, const float* code, const float* scales,
                                const unsigned char* coded_scales, const float* scale_code, const float* offset,
                                T* weight, i64 count, i64 block_shift, i64 group_shift) {
  __shared__ float values[16];
  if (threadIdx.x < 16) values[threadIdx.x] = code[threadIdx.x];
  const i64 first = (i64(blockIdx.x) * THREADS * ITEMS + threadIdx.x) * CHUNK;
  u32 words[ITEMS] = {};
  float factors[ITEMS] = {};
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const i64 start = first + item * THREADS * CHUNK, block = start >> block_shift;
    if (start >= count) continue;
    if (start + CHUNK <= count) {
      words[item] = reinterpret_cast<const u32*>(packed)[start / CHUNK];
    } else {
      for (int byte = 0; start + 2 * byte < count; ++byte) words[item] |= u32(packed[start / 2 + byte]) << 8 * byte;
    }
    factors[item] = coded_scales ? scale_code[coded_scales[block]] * scales[block >> group_shift] + *offset
                                 : scales[block];
  }
  __syncthreads();
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const i64 start = first + item * THREADS * CHUNK;
    Chunk chunk;
    UNROLL for (int i = 0; i < CHUNK; ++i) chunk[i] = values[words[item] >> 4 * (i ^ 1) & 15] * factors[item];
    if (start + CHUNK <= count) store<true>(weight, start, count, chunk);
    else store<false>(weight, start, count, chunk);
  }
}
