// loss = on_target * -log p[target] + uniform * sum(-log p), p = softmax(logits [rows, vocabulary]).
// One block a row, which it reads once in each direction. results is [4, rows].
// The split_ kernels take the logits as two tensors: `width` columns of whole chunks, and a tail of the rest.
#include <common/common.cuh>

enum Result { LOSS, NLL, CORRECT, LOG_SUM_EXP, RESULTS };

constexpr int ITEMS = WHOLE ? 4 : 1;
constexpr int STEP = THREADS * CHUNK;

// One row of the logits or of their gradient. The tail has at most a chunk for each thread.
template <class E>
struct Row {
  E *head, *tail;
  i64 width, tail_width;
  DEVICE Row(E* heads, E* tails, i64 row, i64 head_width, i64 vocabulary)
      : head(heads + row * head_width), tail(tails + row * (vocabulary - head_width)), width(head_width),
        tail_width(vocabulary - head_width) {}
  DEVICE float operator[](i64 column) const { return to_float(column < width ? head[column] : tail[column - width]); }
};

// A running softmax: `exponentials` is relative to `largest`, which first occurs in chunk `best`.
struct Softmax {
  float largest = LOWEST, exponentials = 0.f, plain_sum = 0.f;
  int best = 0;

  template <bool FULL>
  DEVICE void add(const Chunk& chunk, int column, i64 end) {
    float top = largest;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      if (FULL || column + i < end) top = fmaxf(top, chunk[i]);
    }
    if (top > largest) best = column / CHUNK;
    exponentials *= fast_exp2((largest - top) * LOG2_E);
    largest = top;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      if (FULL || column + i < end) exponentials += fast_exp2((chunk[i] - top) * LOG2_E);
      plain_sum += chunk[i];
    }
  }
};

DEVICE void forward(const T* heads, const T* tails, const int* targets, float* results, i64 width, i64 vocabulary,
                    i64 ignore_index, float on_target, float uniform) {
  const i64 row = blockIdx.x, rows = gridDim.x, target = targets[row];
  if (target == ignore_index) {
    if (threadIdx.x < RESULTS) results[threadIdx.x * rows + row] = 0.f;
    return;
  }
  const Row<const T> logits(heads, tails, row, width, vocabulary);
  Softmax own;
  for (int first = threadIdx.x * CHUNK; first < width; first += ITEMS * STEP) {
    Packed<T> loaded[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = load<WHOLE>(logits.head, first + item * STEP, width);
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const int column = first + item * STEP;
      if (column >= width) break;
      own.add<WHOLE>(loaded[item].widen(), column, width);
    }
  }
  if (const int column = threadIdx.x * CHUNK; column < logits.tail_width) {
    own.add<false>(load<false>(logits.tail, column, logits.tail_width).widen(), width + column, vocabulary);
  }

  __shared__ float scratch[3][2 * THREADS / WARP];
  float top[1] = {own.largest};
  group_reduce<THREADS>(top, Max(), scratch[0]);
  float sums[2] = {own.exponentials * fast_exp2((own.largest - top[0]) * LOG2_E), own.plain_sum};
  group_reduce<THREADS>(sums, Sum(), scratch[1]);
  float earliest[1] = {own.largest == top[0] ? -float(own.best) : LOWEST};
  group_reduce<THREADS>(earliest, Max(), scratch[2]);
  if (threadIdx.x > 0) return;

  const float picked = target >= 0 && target < vocabulary ? logits[target] : not_a_number();
  bool correct = picked == top[0] && float(target / CHUNK) == -earliest[0];
  for (i64 column = target / CHUNK * CHUNK; correct && column < target; ++column) correct = logits[column] < picked;
  const float log_total = logf(sums[0]), nll = log_total + (top[0] - picked);
  const float smooth = uniform == 0.f ? 0.f : uniform * vocabulary * (log_total + (top[0] - sums[1] / vocabulary));
  results[LOSS * rows + row] = on_target * nll + smooth;
  results[NLL * rows + row] = nll;
  results[CORRECT * rows + row] = correct;
  results[LOG_SUM_EXP * rows + row] = log_total + top[0];
}

// The gradients may take the logits' place.
DEVICE void backward(const float* d_loss, const T* heads, const T* tails, const int* targets, const float* results,
                     T* d_heads, T* d_tails, i64 per_row, i64 width, i64 vocabulary, i64 ignore_index, float on_target,
                     float uniform) {
  // Last rows first: the forward pass left those in the cache.
  const i64 rows = gridDim.x, row = rows - 1 - blockIdx.x;
  const int target = targets[row], own = threadIdx.x * CHUNK;
  const Row<const T> logits(heads, tails, row, width, vocabulary);
  const Row<T> d_logits(d_heads, d_tails, row, width, vocabulary);
  if (target == ignore_index) {
    for (int column = own; column < width; column += STEP) store<WHOLE>(d_logits.head, column, width, Chunk{});
    if (own < logits.tail_width) store<false>(d_logits.tail, own, logits.tail_width, Chunk{});
    return;
  }
  const float upstream = target >= 0 && target < vocabulary ? d_loss[row * per_row] : not_a_number();
  const float log_sum_exp = results[LOG_SUM_EXP * rows + row];
  const float weight = upstream * (on_target + vocabulary * uniform), shift = upstream * uniform;
  const auto gradient = [&](Chunk chunk, int column) {
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      chunk[i] = weight * fast_exp2((chunk[i] - log_sum_exp) * LOG2_E) - shift;
      if (column + i == target) chunk[i] -= upstream * on_target;
    }
    return chunk;
  };
  for (int first = own; first < width; first += ITEMS * STEP) {
    Packed<T> loaded[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = load<WHOLE>(logits.head, first + item * STEP, width);
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const int column = first + item * STEP;
      store<WHOLE>(d_logits.head, column, width, gradient(loaded[item].widen(), column));
    }
  }
  if (own < logits.tail_width) {
    const Chunk chunk = load<false>(logits.tail, own, logits.tail_width).widen();
    store<false>(d_logits.tail, own, logits.tail_width, gradient(chunk, width + own));
  }
}

KERNEL(THREADS) cross_entropy_forward(const T* logits, const int* targets, float* results, i64 vocabulary,
                                      i64 ignore_index, float on_target, float uniform) {
  forward(logits, nullptr, targets, results, vocabulary, vocabulary, ignore_index, on_target, uniform);
}

KERNEL(THREADS) cross_entropy_backward(const float* d_loss, const T* logits, const int* targets, const float* results,
                                       T* d_logits, i64 per_row, i64 vocabulary, i64 ignore_index, float on_target,
                                       float uniform) {
  backward(d_loss, logits, nullptr, targets, results, d_logits, nullptr, per_row, vocabulary, vocabulary, ignore_index,
           on_target, uniform);
}

KERNEL(THREADS) split_cross_entropy_forward(const T* logits, const T* tail, const int* targets, float* results,
                                            i64 width, i64 vocabulary, i64 ignore_index, float on_target,
                                            float uniform) {
  forward(logits, tail, targets, results, width, vocabulary, ignore_index, on_target, uniform);
}

KERNEL(THREADS) split_cross_entropy_backward(const float* d_loss, T* logits, T* tail, const int* targets,
                                             const float* results, i64 width, i64 vocabulary, i64 ignore_index,
                                             float on_target, float uniform) {
  backward(d_loss, logits, tail, targets, results, logits, tail, 0, width, vocabulary, ignore_index, on_target, uniform);
}
