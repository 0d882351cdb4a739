// Attention's backward pass, which writes `d_q` only in E5M2, as fp8/attention.cuh describes. That is dQ, or with three
// FP8_PARTS the packed dQ, dK and dV.
#if SWEEPS
#include <attention/long_backward.cuh>
#define PARAMETERS BACKWARD_PARAMETERS, const QueryFacts *__restrict__ facts
#define ARGUMENTS BACKWARD_ARGUMENTS, facts
#else
#include <attention/backward.cuh>
#define PARAMETERS BACKWARD_PARAMETERS
#define ARGUMENTS BACKWARD_ARGUMENTS
#endif
#include <fp8/attention.cuh>

template <bool AGAIN>
DEVICE void backward(PARAMETERS, CAST_PARAMETERS, u32 tiles) {
  packed = FP8_PARTS == 3;  // as a constant it saves registers
  cast_tiles<E5M2, AGAIN>(heads, queries, CAST_ARGUMENTS, tiles, [&](u32 head, u32 index, auto& cast) {
    backward_tile(head, index, ARGUMENTS, cast);
  });
}

KERNEL(THREADS, MIN_BLOCKS) fp8_attention_backward(PARAMETERS, CAST_PARAMETERS) {
  backward<false>(ARGUMENTS, CAST_ARGUMENTS, 0);
}

KERNEL(THREADS, 1) fp8_attention_backward_again(PARAMETERS, CAST_PARAMETERS, i64 tiles) {
  backward<true>(ARGUMENTS, CAST_ARGUMENTS, tiles);
}
