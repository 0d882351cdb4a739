// attention/backward.cuh, which writes `d_q` only in E5M2, as fp8/attention.cuh describes. That is dQ, or with three
// PARTS the packed dQ, dK and dV.
#include <attention/backward.cuh>
#include <fp8/attention.cuh>

template <bool AGAIN>
DEVICE void backward(BACKWARD_PARAMETERS, CAST_PARAMETERS) {
  if (PARTS == 3) packed = true;  // as a constant it saves registers
  cast_tiles<E5M2, AGAIN>(heads, queries, CAST_ARGUMENTS, [&](u32 head, u32 index, auto& bytes) {
    if (index * TILE >= max(queries, keys)) return;  // it only pads the layout by columns
    backward_tile(head, index, BACKWARD_ARGUMENTS, [&](int part, const Rounded& strip) {
      if (part < PARTS) bytes.round(part, strip);
      return part < PARTS;
    });
  });
}

KERNEL(THREADS, MIN_BLOCKS) fp8_attention_backward(BACKWARD_PARAMETERS, CAST_PARAMETERS) {
  backward<false>(BACKWARD_ARGUMENTS, CAST_ARGUMENTS);
}

KERNEL(THREADS, 1) fp8_attention_backward_again(BACKWARD_PARAMETERS, CAST_PARAMETERS) {
  backward<true>(BACKWARD_ARGUMENTS, CAST_ARGUMENTS);
}
