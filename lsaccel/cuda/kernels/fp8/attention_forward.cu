// Attention's forward pass, which also writes its result in E4M3, as fp8/attention.cuh describes.
#if SWEEPS
#include <attention/long_forward.cuh>
#else
#include <attention/forward.cuh>
#endif
#include <fp8/attention.cuh>

template <bool AGAIN>
DEVICE void forward(FORWARD_PARAMETERS, CAST_PARAMETERS, u32 tiles) {
  cast_tiles<E4M3, AGAIN>(heads, queries, CAST_ARGUMENTS, tiles, [&](u32 head, u32 index, auto& cast) {
    forward_tile(head, index, FORWARD_ARGUMENTS, cast);
  });
}

KERNEL(THREADS, MIN_BLOCKS) fp8_attention_forward(FORWARD_PARAMETERS, CAST_PARAMETERS) {
  forward<false>(FORWARD_ARGUMENTS, CAST_ARGUMENTS, 0);
}

KERNEL(THREADS, 1) fp8_attention_forward_again(FORWARD_PARAMETERS, CAST_PARAMETERS, i64 tiles) {
  forward<true>(FORWARD_ARGUMENTS, CAST_ARGUMENTS, tiles);
}
