// attention/hopper/backward.cuh, with at most a block for each multiprocessor.
#include <attention/hopper/backward.cuh>

KERNEL(BLOCK_THREADS, 1)
hopper_attention_backward(BACKWARD_PARAMETERS, const QueryFacts* __restrict__ facts, int* handed_out) {
  backward_tiles(BACKWARD_ARGUMENTS, facts, handed_out, NoCast());
}
