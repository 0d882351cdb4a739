// What the backward pass over long sequences needs to know of each query, as [queries, heads] QueryFacts:
// log_sum_exp, delta = rowsum(dO * out) and the query's dropout word. A thread writes one head of one query.
#include <attention/strips.cuh>

#if __CUDA_ARCH__ / 100 == 10  // without a number of blocks, its compiler saves registers until it spills
KERNEL(THREADS, 1)
#else
KERNEL(THREADS)
#endif
query_facts(const T* __restrict__ d_out, const T* __restrict__ out, const float* __restrict__ log_sum_exp,
            QueryFacts* facts, i64 heads, const u64* seed, i64 site, float rate, i64 queries) {
  // ROW_LANES lanes read each of their heads together.
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, first = index - threadIdx.x % ROW_LANES;
  float products[ROW_LANES] = {};
  UNROLL for (int turn = 0; turn < ROW_LANES; ++turn) {
    const i64 start = min(first + turn, queries * heads - 1) * HEAD_SIZE;
    const Chunk d_result = load<true>(d_out + start, copied_column(), HEAD_SIZE).widen();
    const Chunk result = load<true>(out + start, copied_column(), HEAD_SIZE).widen();
    UNROLL for (int i = 0; i < CHUNK; ++i) products[turn] += d_result[i] * result[i];
  }
  const float delta = sum_in_turns(products);
  const i64 query = index / heads, head = index % heads;
  if (query >= queries) return;
  const u32 normalizer = __float_as_uint(log_sum_exp[head * queries + query] * LOG2_E);
  const u32 word = PairDropout(seed, site, rate, head).query_word(query);
  store_vector(reinterpret_cast<uint4*>(facts + index), {normalizer, __float_as_uint(delta * (1.f - rate)), word, 0});
}
