// fp8/attention/forward.cu, for long sequences on Hopper. The last two launches are alike.
#include <attention/hopper/forward.cuh>
#include <fp8/attention/strip_cast.cuh>

KERNEL(BLOCK_THREADS, 1) fp8_hopper_attention_forward(FORWARD_PARAMETERS, CAST_PARAMETERS, int* handed_out) {
  StripCast<E4M3> cast = {{u32(heads * HEAD_SIZE), notes, QUERY_LAYOUTS}};
  if (scale && cast.settles(scale)) return;
  forward_tiles(FORWARD_ARGUMENTS, handed_out, cast);
  if (!scale) cast.note_largest();
}
