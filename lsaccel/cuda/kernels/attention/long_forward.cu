// attention/long_forward.cuh, with a block for each head (blockIdx.x) and tile (blockIdx.y).
#include <attention/long_forward.cuh>

KERNEL(THREADS, MIN_BLOCKS) long_attention_forward(FORWARD_PARAMETERS) {
  // Under a causal mask late tiles take longest, so they go first.
  forward_tile(blockIdx.x, gridDim.y - 1 - blockIdx.y, FORWARD_ARGUMENTS, NoCast());
}
