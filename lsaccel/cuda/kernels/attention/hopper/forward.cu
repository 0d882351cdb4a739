// attention/hopper/forward.cuh, with at most a block for each multiprocessor.
#include <attention/hopper/forward.cuh>

KERNEL(BLOCK_THREADS, 1) hopper_attention_forward(FORWARD_PARAMETERS, int* handed_out) {
  forward_tiles(FORWARD_ARGUMENTS, handed_out, NoCast());
}
