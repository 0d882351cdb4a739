// out[row, head] = softmax(scale * q . K + position bias) V, for one query a row.
//
// Self-attention reads the cache rows that the row's ancestry names, and stores the new token's key and
// value. Cross-attention reads a span of the source. Neighbouring rows are hypotheses of one sentence and
// share most keys, so a block takes one head of several rows and finds those keys in L1. Neighbouring blocks
// take the other heads, so that each key's row is read from memory in one go.
//
// A group of LANES lanes takes a key at a time, eight elements each. `splits` groups share a query: one when rows
// are many, and up to the whole block when they are few.
#include <attention/relative_bias.cuh>

constexpr int WARPS = THREADS / WARP;
constexpr int CHUNKS = (HEAD_SIZE + CHUNK - 1) / CHUNK;
constexpr int LANES = KEY_LANES;
constexpr int PIECES = (CHUNKS + LANES - 1) / LANES;  // chunks for each lane
constexpr int GROUPS = WARP / LANES;
constexpr int IN_FLIGHT = PIECES > 1 ? 1 : sizeof(T) == 2 ? 4 : 2;  // keys that a group loads before using any

// A weighted sum of values, with weights exp2(score - top).
struct Partial {
  float top, total;
  Chunk sums[PIECES];

  DEVICE void raise(float new_top) {
    const float factor = fast_exp2(top - new_top);
    top = new_top, total *= factor;
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      UNROLL for (int i = 0; i < CHUNK; ++i) sums[piece][i] *= factor;
    }
  }
};

DEVICE int column_of(int piece) { return (piece * LANES + threadIdx.x % LANES) * CHUNK; }

// `locate(j)` is the address of key j, or null to leave it out. Its value lies `width` further on.
// `score(j, dot)` turns a dot product into a score.
template <class Locate, class Score>
DEVICE void attend(const T* query, T* out, int count, i64 width, int splits, Locate locate, Score score) {
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, split = threadIdx.x / LANES & (splits - 1);
  Chunk q[PIECES] = {};
  if (count > 0) {
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      q[piece] = load<WHOLE_CHUNKS>(query, column_of(piece), HEAD_SIZE).widen();
    }
  }
  Partial own = {LOWEST, 0.f, {}};
  for (int first = split * IN_FLIGHT; ballot(first < count); first += splits * IN_FLIGHT) {
    const T* addresses[IN_FLIGHT];
    UNROLL for (int item = 0; item < IN_FLIGHT; ++item) {
      addresses[item] = first + item < count ? locate(first + item) : nullptr;
    }
    Packed<T> keys[IN_FLIGHT][PIECES] = {}, values[IN_FLIGHT][PIECES] = {};
    UNROLL for (int item = 0; item < IN_FLIGHT; ++item) {
      if (!addresses[item]) continue;
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        keys[item][piece] = load<WHOLE_CHUNKS>(addresses[item], column_of(piece), HEAD_SIZE);
        values[item][piece] = load<WHOLE_CHUNKS>(addresses[item] + width, column_of(piece), HEAD_SIZE);
      }
    }
    float scores[IN_FLIGHT], top = own.top;
    UNROLL for (int item = 0; item < IN_FLIGHT; ++item) {
      float dot = 0.f;
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        const Chunk key = keys[item][piece].widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) dot += q[piece][i] * key[i];
      }
      dot = warp_reduce<LANES>(dot, Sum());
      scores[item] = addresses[item] ? score(first + item, dot) * LOG2_E : minus_infinity();
      top = fmaxf(top, scores[item]);
    }
    own.raise(top);
    UNROLL for (int item = 0; item < IN_FLIGHT; ++item) {
      const float weight = fast_exp2(scores[item] - top);
      own.total += weight;
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        const Chunk value = values[item][piece].widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) own.sums[piece][i] += weight * value[i];
      }
    }
  }

  for (int distance = LANES; distance < min(splits * LANES, WARP); distance *= 2) {
    own.raise(fmaxf(own.top, shuffle_xor(own.top, distance)));
    own.total += shuffle_xor(own.total, distance);
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      UNROLL for (int i = 0; i < CHUNK; ++i) own.sums[piece][i] += shuffle_xor(own.sums[piece][i], distance);
    }
  }
  __shared__ Partial partials[WARPS][LANES];
  if (splits > GROUPS) {
    if (lane < LANES) partials[warp][lane] = own;
    __syncthreads();
  }
  if (split > 0 || !out) return;
  for (int other = 1; other * GROUPS < splits && other * GROUPS * IN_FLIGHT < count; ++other) {
    const Partial& next = partials[warp + other][lane];
    own.raise(fmaxf(own.top, next.top));
    const float factor = fast_exp2(next.top - own.top);
    own.total += factor * next.total;
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      UNROLL for (int i = 0; i < CHUNK; ++i) own.sums[piece][i] += factor * next.sums[piece][i];
    }
  }
  const float reciprocal = own.total == 0.f ? 0.f : 1.f / own.total;
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    UNROLL for (int i = 0; i < CHUNK; ++i) own.sums[piece][i] *= reciprocal;
    store<WHOLE_CHUNKS>(out, column_of(piece), HEAD_SIZE, own.sums[piece]);
  }
}

DEVICE i64 row_of_group(u32 splits) { return (blockIdx.y * (THREADS / LANES) + threadIdx.x / LANES) / splits; }

// qkv is [rows, 3 * width], cache [entries, 2 * width] and ancestry [2, most_rows, steps].
KERNEL(THREADS, 3)
decode_self_attention(const T* qkv, T* cache, const int* index, const int* parents, const int* entries,
                      const int* ancestry, const T* bias_table, T* out, i64 rows, i64 heads,
                      i64 most_rows, i64 steps, i64 splits) {
  const i64 row = row_of_group(splits), width = heads * HEAD_SIZE, head = blockIdx.x;
  const int last = *index, entry = row < rows ? entries[row] : -1;
  const bool live = row < rows && parents[row] >= 0;
  const T* query = qkv + row * 3 * width + head * HEAD_SIZE;
  const int* line = ancestry + ((last & 1) * most_rows + row) * steps;
  T* stored = cache + head * HEAD_SIZE;
  const auto locate = [&](int j) -> const T* {
    if (j == last) return entry < 0 ? nullptr : query + width;
    return line[j] < 0 ? nullptr : stored + line[j] * (2 * width);
  };
  const PositionBias bias(bias_table, heads, head);
  if constexpr (BIASED) __syncthreads();
  const auto score = [&](int j, float dot) { return (dot + bias.at(j - last)) * score_scale(); };
  T* result = row < rows ? out + row * width + head * HEAD_SIZE : nullptr;
  attend(query, result, live ? last + 1 : 0, width, splits, locate, score);
  if (entry < 0 || (threadIdx.x / LANES & (splits - 1))) return;
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      const Chunk chunk = load<WHOLE_CHUNKS>(query + (1 + half) * width, column_of(piece), HEAD_SIZE).widen();
      store<WHOLE_CHUNKS>(stored + (2 * i64(entry) + half) * width, column_of(piece), HEAD_SIZE, chunk);
    }
  }
}

// q is [rows, width], memory [source rows, stride], sources [rows, 2] and scores [rows, heads, most_keys].
KERNEL(THREADS, 3)
decode_cross_attention(const T* q, const T* memory, const int* sources, T* out, float* scores, i64 rows,
                      i64 heads, i64 stride, i64 kv_start, i64 most_keys, i64 splits) {
  const i64 row = row_of_group(splits), width = heads * HEAD_SIZE, head = blockIdx.x;
  const int begin = row < rows ? sources[2 * row] : 0, end = row < rows ? sources[2 * row + 1] : 0;
  const T* keys = memory + begin * stride + kv_start + head * HEAD_SIZE;
  const auto locate = [&](int j) { return keys + j * stride; };
  const auto score = [&](int j, float dot) {
    if (scores && threadIdx.x % LANES == 0) scores[(row * heads + head) * most_keys + j] = dot * score_scale();
    return dot * score_scale();
  };
  T* result = row < rows ? out + row * width + head * HEAD_SIZE : nullptr;
  attend(q + row * width + head * HEAD_SIZE, result, end - begin, width, splits, locate, score);
}
