// A matrix that lies in memory in 16 bits, cast as fp8/cast.cuh describes.
#include <fp8/cast.cuh>

KERNEL(THREADS, RESIDENT) cast_input(const T* x, CAST_PARAMETERS) {
  cast<false>(Plain{x, int(rows), int(width), int(width)}, CAST_ARGUMENTS);
}

KERNEL(THREADS, RESIDENT) cast_gradient(const T* d_y, CAST_PARAMETERS) {
  cast<true>(Plain{d_y, int(rows), int(width), int(width)}, CAST_ARGUMENTS);
}
