// Starts the count of attention/hopper/queue.cuh at zero, in one thread.
#include <common/common.cuh>

KERNEL(1) start_queue(int* handed_out) { *handed_out = 0; }
