// attention/long_backward.cuh, with a block for each head (blockIdx.x) and tile (blockIdx.y).
#include <attention/long_backward.cuh>

KERNEL(THREADS, MIN_BLOCKS) long_attention_backward(BACKWARD_PARAMETERS, const QueryFacts* __restrict__ facts) {
  backward_tile(blockIdx.x, blockIdx.y, BACKWARD_ARGUMENTS, facts, NoCast());
}
