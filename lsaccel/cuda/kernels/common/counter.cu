// Clears the counter by which a later kernel's blocks share out their tiles, in one thread.
#include <common/common.cuh>

KERNEL(1) clear_counter(int* counter) { *counter = 0; }
