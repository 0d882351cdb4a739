// fp8/attention/backward.cu, for long sequences on Hopper. The last two launches are alike.
#include <attention/hopper/backward.cuh>
#include <fp8/attention/strip_cast.cuh>

KERNEL(BLOCK_THREADS, 1)
fp8_hopper_attention_backward(BACKWARD_PARAMETERS, const QueryFacts* __restrict__ facts, KV_PARAMETERS, CAST_PARAMETERS,
                              int* handed_out) {
  packed = PACKED;  // as a constant it saves registers
  StripCast<E5M2> cast = {{u32(heads * HEAD_SIZE), notes, QUERY_LAYOUTS, KEY_LAYOUTS, kv_sums}};
  if (scale && cast.settles(scale)) return;
  backward_tiles(BACKWARD_ARGUMENTS, facts, handed_out, cast);
  if (!scale) cast.note_largest();
}
