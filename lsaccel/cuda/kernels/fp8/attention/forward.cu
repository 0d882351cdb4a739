// Attention's forward pass, which also writes its result in E4M3, as fp8/attention/cast.cuh describes.
#if SWEEPS
#include <attention/long_forward.cuh>
#else
#include <attention/forward.cuh>
#endif
#include <fp8/attention/tiles.cuh>

template <bool AGAIN>
DEVICE void forward(FORWARD_PARAMETERS, CAST_PARAMETERS, u32 tiles) {
  CastFor<E4M3> cast = {{u32(heads * HEAD_SIZE), notes, QUERY_LAYOUTS}};
  cast_tiles<AGAIN>(cast, scale, heads, tiles, [&](u32 head, u32 index) {
    if (SWEEPS && !AGAIN) index = gridDim.y - 1 - index;  // as in attention/long_forward.cu
    forward_tile(head, index, FORWARD_ARGUMENTS, cast);
  });
}

KERNEL(THREADS, MIN_BLOCKS) fp8_attention_forward(FORWARD_PARAMETERS, CAST_PARAMETERS) {
  forward<false>(FORWARD_ARGUMENTS, CAST_ARGUMENTS, 0);
}

KERNEL(THREADS, 1) fp8_attention_forward_again(FORWARD_PARAMETERS, CAST_PARAMETERS, i64 tiles) {
  forward<true>(FORWARD_ARGUMENTS, CAST_ARGUMENTS, tiles);
}
