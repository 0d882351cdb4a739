// Attention for any element type, head size and card, and for decoding.
//
//   P = softmax(scale Q K^T + bias) over each query's span of keys,  out = dropout(P) V
//
// A team of TEAM lanes holds one row of one head in registers and walks along its span, a few rows at
// a time; neighbouring teams read the same rows, so the L1 cache serves most loads. blockIdx.y is the head.
#include <attention/relative_bias.cuh>

constexpr int THREADS = 128;
constexpr int TEAMS = THREADS / TEAM;
constexpr int PARTS = (HEAD_SIZE + TEAM * CHUNK - 1) / (TEAM * CHUNK);
constexpr int SHARE = PARTS * CHUNK;

// One lane's share of a row of one head.
struct Share {
  Chunk parts[PARTS] = {};
  DEVICE float& operator[](int i) { return parts[i / CHUNK][i % CHUNK]; }
  DEVICE float operator[](int i) const { return parts[i / CHUNK][i % CHUNK]; }
};

// The team moves a row in 16-byte units, side by side, so a chunk of floats is two separate quads.
constexpr bool IN_QUADS = HEADS_ALIGNED && sizeof(T) == sizeof(float);

DEVICE int first_column(int unit, int elements) { return (unit * TEAM + threadIdx.x % TEAM) * elements; }

// A row that is not wanted may be junk or out of bounds, and reads as zeros.
DEVICE Share load_share(const T* row, bool wanted) {
  Share share;
  if constexpr (IN_QUADS) {
    UNROLL for (int i = 0; i < SHARE; i += 4) {
      const int column = first_column(i / 4, 4);
      const float4 quad = wanted && column < HEAD_SIZE ? *reinterpret_cast<const float4*>(row + column) : float4{};
      share[i] = quad.x, share[i + 1] = quad.y, share[i + 2] = quad.z, share[i + 3] = quad.w;
    }
  } else {
    UNROLL for (int part = 0; part < PARTS; ++part) {
      share.parts[part] = load<HEADS_ALIGNED>(row, first_column(part, CHUNK), wanted ? HEAD_SIZE : 0).widen();
    }
  }
  return share;
}

DEVICE void store_share(T* row, Share share, float scale) {
  UNROLL for (int i = 0; i < SHARE; ++i) share[i] *= scale;
  if constexpr (IN_QUADS) {
    UNROLL for (int i = 0; i < SHARE; i += 4) {
      const int column = first_column(i / 4, 4);
      const float4 quad = {share[i], share[i + 1], share[i + 2], share[i + 3]};
      if (column < HEAD_SIZE) *reinterpret_cast<float4*>(row + column) = quad;
    }
  } else {
    UNROLL for (int part = 0; part < PARTS; ++part) {
      store<HEADS_ALIGNED>(row, first_column(part, CHUNK), HEAD_SIZE, share.parts[part]);
    }
  }
}

DEVICE float dot(const Share& a, const Share& b) {
  float sum = 0.f;
  UNROLL for (int i = 0; i < SHARE; ++i) sum += a[i] * b[i];
  return warp_reduce<TEAM>(sum, Sum());
}

DEVICE float biased(float score, const PositionBias& bias, int distance) {
  return BIASED ? score + bias.at(distance) : score;
}

DEVICE void add_scaled(Share& sum, const Share& term, float scale) {
  UNROLL for (int i = 0; i < SHARE; ++i) sum[i] += term[i] * scale;
}

// Shuffles need the whole warp, so its teams all walk as far as the one with the longest span.
DEVICE int longest_in_warp(int2 span) {
  int length = span.y - span.x;
  UNROLL for (int distance = TEAM; distance < WARP; distance *= 2) length = max(length, shuffle_xor(length, distance));
  return length;
}

template <class V>
DEVICE V from_teammate(V value, int teammate) { return shuffle(value, threadIdx.x % WARP / TEAM * TEAM + teammate); }

// With DECODING there are few queries, so a whole warp takes each, and its teams divide the span.
// With CACHED the keys have rows of their own, and a query's position is that of its last key.
KERNEL(THREADS)
attention_forward(const T* __restrict__ q, const T* __restrict__ kv, const int2* __restrict__ key_spans,
                  T* __restrict__ out, float* __restrict__ log_sum_exp, i64 kv_start, i64 heads, const u64* seed,
                  i64 site, float rate, i64 queries, i64 q_stride, i64 kv_stride, const T* bias_table) {
  constexpr int SPLITS = DECODING ? WARP / TEAM : 1, BATCH = PARTS == 1 ? 4 : 1;
  const int head = blockIdx.y, split = threadIdx.x / TEAM % SPLITS;
  const i64 query = (i64(blockIdx.x) * TEAMS + threadIdx.x / TEAM) / SPLITS;
  const i64 width = heads * HEAD_SIZE, column = i64(head) * HEAD_SIZE;
  const PairDropout dropout(seed, site, rate, head);
  const int2 span = query < queries ? key_spans[query] : make_int2(0, 0);
  const Share own = load_share(q + query * q_stride + column, span.x < span.y);
  const u32 own_word = dropout.query_word(query);
  const PositionBias bias(bias_table, heads, head);
  const int position = CACHED ? span.y - 1 : int(query);
  if (BIASED) __syncthreads();

  Share result;
  float peak = LOWEST, total = 0.f;
  for (int done = 0, longest = longest_in_warp(span); done < longest; done += SPLITS * BATCH) {
    const int first = span.x + done + split * BATCH;
    const u32 word = dropout.key_word(first + threadIdx.x % BATCH);
    Share keys[BATCH], values[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const T* key = kv + (first + i) * kv_stride + kv_start + column;
      keys[i] = load_share(key, first + i < span.y);
      values[i] = load_share(key + width, first + i < span.y);
    }
    float scores[BATCH];
    const float old_peak = peak;
    UNROLL for (int i = 0; i < BATCH; ++i) {
      scores[i] = __fmul_rn(biased(dot(own, keys[i]), bias, first + i - position), score_scale() * LOG2_E);
      if (first + i < span.y) peak = fmaxf(peak, scores[i]);
    }
    const float decay = fast_exp2(old_peak - peak);
    total *= decay;
    UNROLL for (int i = 0; i < SHARE; ++i) result[i] *= decay;
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const float weight = first + i < span.y ? fast_exp2(scores[i] - peak) : 0.f;
      total += weight;
      add_scaled(result, values[i], dropout.keeps(own_word, from_teammate(word, i)) ? weight : 0.f);
    }
  }

  UNROLL for (int distance = TEAM; distance < SPLITS * TEAM; distance *= 2) {
    const float old_peak = peak;
    peak = fmaxf(peak, shuffle_xor(peak, distance));
    const float decay = fast_exp2(old_peak - peak);
    total = total * decay + shuffle_xor(total * decay, distance);
    UNROLL for (int i = 0; i < SHARE; ++i) result[i] = result[i] * decay + shuffle_xor(result[i] * decay, distance);
  }
  if (query >= queries || split > 0) return;
  const bool empty = span.x >= span.y;
  store_share(out + query * width + column, result, empty ? 0.f : dropout.scale / total);
  if (threadIdx.x % TEAM == 0) log_sum_exp[head * queries + query] = empty ? 0.f : peak * LN_2 + logf(total);
}

#if !DECODING
// The gradient of one head's position bias. Each team has its own sums by bucket, so their order is fixed.
struct TeamBiasGradient {
  float* by_team = nullptr;
  unsigned char* buckets = nullptr;  // by distance

  // The whole block must call this and `store`.
  DEVICE TeamBiasGradient() {
    if constexpr (BIASED) {
      __shared__ float sums[TEAMS * BUCKETS + 1];
      __shared__ unsigned char owners[DISTANCES];
      by_team = sums, buckets = owners;
      for (int i = threadIdx.x; i < TEAMS * BUCKETS; i += THREADS) sums[i] = 0.f;
      for_each_bucket(THREADS, [&](int bucket, int begin, int end) {
        for (int i = begin + threadIdx.x % 4; i < end; i += 4) owners[i] = bucket;
      });
      __syncthreads();
    }
  }

  DEVICE void add(float d_score, int distance) const {
    if (!BIASED || threadIdx.x % TEAM) return;
    by_team[threadIdx.x / TEAM * BUCKETS + buckets[distance_index(distance)]] += d_score;
  }

  DEVICE void store(float* partials, int heads, int head) const {
    if (!BIASED) return;
    __syncthreads();
    for (int bucket = threadIdx.x; bucket < BUCKETS; bucket += THREADS) {
      float sum = 0.f;
      for (int team = 0; team < TEAMS; ++team) sum += by_team[team * BUCKETS + bucket];
      partials[bucket * heads + head] = sum;
    }
  }
};

// dS = P * (dropout(dO V^T) - rowsum(dO * out)),  dQ = scale dS K,  dK = scale dS^T Q,  dV = dropout(P)^T dO
//
// The first blocks own queries and the others own keys, so that each sum has one owner.
KERNEL(THREADS)
attention_backward(const T* __restrict__ d_out, const T* __restrict__ q, const T* __restrict__ kv,
                   const T* __restrict__ out, const float* __restrict__ log_sum_exp,
                   const int2* __restrict__ key_spans, const int2* __restrict__ query_spans, T* d_q, T* d_kv,
                   float* /* column sums are left to the caller */, i64 kv_start, i64 heads, const u64* seed,
                   i64 site, float rate, i64 queries, i64 keys, i64 q_stride, i64 kv_stride, i64 packed,
                   const T* bias_table, float* bias_sums) {
  constexpr int BATCH = PARTS == 1 ? 4 : 1;
  const int head = blockIdx.y;
  const i64 width = heads * HEAD_SIZE, column = i64(head) * HEAD_SIZE, query_blocks = (queries + TEAMS - 1) / TEAMS;
  const PairDropout dropout(seed, site, rate, head);
  const PositionBias bias(bias_table, heads, head);
  const TeamBiasGradient d_bias;
  log_sum_exp += head * queries;

  if (blockIdx.x < query_blocks) {
    const i64 query = i64(blockIdx.x) * TEAMS + threadIdx.x / TEAM;
    const int2 span = query < queries ? key_spans[query] : make_int2(0, 0);
    const bool active = span.x < span.y;
    const Share own = load_share(q + query * q_stride + column, active);
    const Share d_result = load_share(d_out + query * width + column, active);
    const float delta = dot(d_result, load_share(out + query * width + column, active));
    const float normalizer = active ? log_sum_exp[query] : 0.f;
    const u32 own_word = dropout.query_word(query);
    Share d_query;
    for (int first = span.x, last = first + longest_in_warp(span); first < last; first += BATCH) {
      const u32 word = dropout.key_word(first + threadIdx.x % BATCH);
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const bool wanted = first + i < span.y;
        const T* row = kv + (first + i) * kv_stride + kv_start + column;
        const Share key = load_share(row, wanted), value = load_share(row + width, wanted);
        const int distance = first + i - int(query);
        const float weight = fast_exp2((biased(dot(own, key), bias, distance) * score_scale() - normalizer) * LOG2_E);
        const float factor = dropout.keeps(own_word, from_teammate(word, i)) ? dropout.scale : 0.f;
        const float d_score = weight * (dot(d_result, value) * factor - delta);
        add_scaled(d_query, key, wanted ? d_score : 0.f);
        if (wanted) d_bias.add(d_score, distance);
      }
    }
    if (query < queries) store_share(d_q + query * (packed ? q_stride : width) + column, d_query, score_scale());
    if (bias_sums) d_bias.store(bias_sums + blockIdx.x * heads * BUCKETS, heads, head);
    return;
  }

  const i64 key = (blockIdx.x - query_blocks) * TEAMS + threadIdx.x / TEAM;
  const i64 offset = key * kv_stride + kv_start + column;
  const int2 span = key < keys ? query_spans[key] : make_int2(0, 0);
  const Share own = load_share(kv + offset, span.x < span.y), value = load_share(kv + offset + width, span.x < span.y);
  const u32 own_word = dropout.key_word(key);
  Share d_key, d_value;
  for (int first = span.x, last = first + longest_in_warp(span); first < last; first += BATCH) {
    const u32 word = dropout.query_word(first + threadIdx.x % BATCH);
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int row = first + i;
      const bool wanted = row < span.y;
      const Share query = load_share(q + row * q_stride + column, wanted);
      const Share d_result = load_share(d_out + row * width + column, wanted);
      Share excess = load_share(out + row * width + column, wanted);
      const float score = biased(dot(own, query), bias, int(key) - row) * score_scale();
      const float weight = wanted ? fast_exp2((score - log_sum_exp[row]) * LOG2_E) : 0.f;
      const float factor = dropout.keeps(own_word, from_teammate(word, i)) ? dropout.scale : 0.f;
      add_scaled(excess, value, -factor);
      add_scaled(d_key, query, -weight * dot(d_result, excess));
      add_scaled(d_value, d_result, weight * factor);
    }
  }
  if (key >= keys) return;
  T* d_row = (packed ? d_q : d_kv) + offset;
  store_share(d_row, d_key, score_scale());
  store_share(d_row + width, d_value, 1.f);
}
#endif
