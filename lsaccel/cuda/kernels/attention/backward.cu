// attention/backward.cuh, with a block for each head (blockIdx.x) and tile (blockIdx.y).
#include <attention/backward.cuh>

KERNEL(THREADS, MIN_BLOCKS) attention_backward(BACKWARD_PARAMETERS) {
  backward_tile(blockIdx.x, blockIdx.y, BACKWARD_ARGUMENTS, NoCast());
}
