// fp8/attention_forward.cu, for long sequences on Hopper.
#include <attention/hopper/forward.cuh>
#include <fp8/attention.cuh>

KERNEL(BLOCK_THREADS, 1) fp8_hopper_attention_forward(FORWARD_PARAMETERS, CAST_PARAMETERS, int* handed_out) {
  cast_queue<E4M3>(heads, queries, CAST_ARGUMENTS, [&](auto& cast) {
    forward_tiles(FORWARD_ARGUMENTS, handed_out, cast);
  });
}
