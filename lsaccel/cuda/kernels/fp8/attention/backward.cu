// Attention's backward pass, which writes some gradients only in E5M2, as fp8/attention/cast.cuh describes.
#if SWEEPS
#include <attention/long_backward.cuh>
#define PARAMETERS BACKWARD_PARAMETERS, const QueryFacts *__restrict__ facts
#define ARGUMENTS BACKWARD_ARGUMENTS, facts
#else
#include <attention/backward.cuh>
#define PARAMETERS BACKWARD_PARAMETERS
#define ARGUMENTS BACKWARD_ARGUMENTS
#endif
#include <fp8/attention/tiles.cuh>

template <bool AGAIN>
DEVICE void backward(PARAMETERS, KV_PARAMETERS, CAST_PARAMETERS, u32 tiles) {
  packed = PACKED;  // as a constant it saves registers
  CastFor<E5M2> cast = {{u32(heads * HEAD_SIZE), notes, QUERY_LAYOUTS, KEY_LAYOUTS, kv_sums}};
  cast_tiles<AGAIN>(cast, scale, heads, tiles, [&](u32 head, u32 index) {
    backward_tile(head, index, ARGUMENTS, cast);
  });
}

KERNEL(THREADS, MIN_BLOCKS) fp8_attention_backward(PARAMETERS, KV_PARAMETERS, CAST_PARAMETERS) {
  backward<false>(ARGUMENTS, KV_ARGUMENTS, CAST_ARGUMENTS, 0);
}

KERNEL(THREADS, 1) fp8_attention_backward_again(PARAMETERS, KV_PARAMETERS, CAST_PARAMETERS, i64 tiles) {
  backward<true>(ARGUMENTS, KV_ARGUMENTS, CAST_ARGUMENTS, tiles);
}
