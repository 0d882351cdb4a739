// attention/forward.cuh, which also writes its result in E4M3, as fp8/attention.cuh describes.
#include <attention/forward.cuh>
#include <fp8/attention.cuh>

template <bool AGAIN>
DEVICE void forward(FORWARD_PARAMETERS, CAST_PARAMETERS) {
  cast_tiles<E4M3, AGAIN>(heads, queries, CAST_ARGUMENTS, [&](u32 head, u32 index, auto& bytes) {
    bytes.round(0, forward_tile(head, index, FORWARD_ARGUMENTS));
  });
}

KERNEL(THREADS, MIN_BLOCKS) fp8_attention_forward(FORWARD_PARAMETERS, CAST_PARAMETERS) {
  forward<false>(FORWARD_ARGUMENTS, CAST_ARGUMENTS);
}

KERNEL(THREADS, 1) fp8_attention_forward_again(FORWARD_PARAMETERS, CAST_PARAMETERS) {
  forward<true>(FORWARD_ARGUMENTS, CAST_ARGUMENTS);
}
