// fp8/attention_backward.cu, for long sequences on Hopper.
#include <attention/hopper/backward.cuh>
#include <fp8/attention.cuh>

KERNEL(BLOCK_THREADS, 1)
fp8_hopper_attention_backward(BACKWARD_PARAMETERS, const QueryFacts* __restrict__ facts, CAST_PARAMETERS,
                              int* handed_out) {
  packed = FP8_PARTS == 3;  // as a constant it saves registers
  cast_queue<E5M2>(heads, queries, CAST_ARGUMENTS, [&](auto& cast) {
    backward_tiles(BACKWARD_ARGUMENTS, facts, handed_out, cast);
  });
}
