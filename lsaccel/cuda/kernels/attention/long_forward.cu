// attention/long_forward.cuh, with a block for each head (blockIdx.x) and tile (blockIdx.y).
#include <attention/long_forward.cuh>

KERNEL(THREADS, MIN_BLOCKS) long_attention_forward(FORWARD_PARAMETERS) {
  forward_tile(blockIdx.x, blockIdx.y, FORWARD_ARGUMENTS, NoCast());
}
