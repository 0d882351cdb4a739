// loss = on_target * -log p[target] + uniform * sum(-log p), p = softmax(logits [rows, vocabulary]).
// One block a row, which it reads once in each direction. results is [4, rows].
#include <common/common.cuh>

enum Result { LOSS, NLL, CORRECT, LOG_SUM_EXP, RESULTS };

constexpr int ITEMS = WHOLE ? 4 : 1;
constexpr int STEP = THREADS * CHUNK;

KERNEL(THREADS) cross_entropy_forward(const T* logits, const int* targets, float* results, i64 vocabulary,
                                      i64 ignore_index, float on_target, float uniform) {
  const i64 row = blockIdx.x, rows = gridDim.x, target = targets[row];
  if (target == ignore_index) {
    if (threadIdx.x < RESULTS) results[threadIdx.x * rows + row] = 0.f;
    return;
  }
  logits += row * vocabulary;

  // A running softmax: `exponentials` is relative to `largest`, which first occurs in chunk `best`.
  float largest = LOWEST, exponentials = 0.f, plain_sum = 0.f;
  int best = 0;
  for (int first = threadIdx.x * CHUNK; first < vocabulary; first += ITEMS * STEP) {
    Packed<T> loaded[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = load<WHOLE>(logits, first + item * STEP, vocabulary);
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const int column = first + item * STEP;
      if (column >= vocabulary) break;
      const Chunk chunk = loaded[item].widen();
      float top = largest;
      UNROLL for (int i = 0; i < CHUNK; ++i) {
        if (WHOLE || column + i < vocabulary) top = fmaxf(top, chunk[i]);
      }
      if (top > largest) best = column / CHUNK;
      exponentials *= fast_exp2((largest - top) * LOG2_E);
      largest = top;
      UNROLL for (int i = 0; i < CHUNK; ++i) {
        if (WHOLE || column + i < vocabulary) exponentials += fast_exp2((chunk[i] - top) * LOG2_E);
        plain_sum += chunk[i];
      }
    }
  }

  __shared__ float scratch[3][2 * THREADS / WARP];
  float top[1] = {largest};
  group_reduce<THREADS>(top, Max(), scratch[0]);
  float sums[2] = {exponentials * fast_exp2((largest - top[0]) * LOG2_E), plain_sum};
  group_reduce<THREADS>(sums, Sum(), scratch[1]);
  float earliest[1] = {largest == top[0] ? -float(best) : LOWEST};
  group_reduce<THREADS>(earliest, Max(), scratch[2]);
  if (threadIdx.x > 0) return;

  const float picked = target >= 0 && target < vocabulary ? to_float(logits[target]) : not_a_number();
  bool correct = picked == top[0] && float(target / CHUNK) == -earliest[0];
  for (i64 column = target / CHUNK * CHUNK; correct && column < target; ++column) {
    correct = to_float(logits[column]) < picked;
  }
  const float log_total = logf(sums[0]), nll = log_total + (top[0] - picked);
  const float smooth = uniform == 0.f ? 0.f : uniform * vocabulary * (log_total + (top[0] - sums[1] / vocabulary));
  results[LOSS * rows + row] = on_target * nll + smooth;
  results[NLL * rows + row] = nll;
  results[CORRECT * rows + row] = correct;
  results[LOG_SUM_EXP * rows + row] = log_total + top[0];
}

// d_logits may be logits.
KERNEL(THREADS) cross_entropy_backward(const float* d_loss, const T* logits, const int* targets, const float* results,
                                       T* d_logits, i64 per_row, i64 vocabulary, i64 ignore_index, float on_target,
                                       float uniform) {
  // Last rows first: the forward pass left those in the cache.
  const i64 rows = gridDim.x, row = rows - 1 - blockIdx.x;
  const int target = targets[row];
  logits += row * vocabulary, d_logits += row * vocabulary;
  if (target == ignore_index) {
    for (int column = threadIdx.x * CHUNK; column < vocabulary; column += STEP) {
      store<WHOLE>(d_logits, column, vocabulary, Chunk{});
    }
    return;
  }
  const float upstream = target >= 0 && target < vocabulary ? d_loss[row * per_row] : not_a_number();
  const float log_sum_exp = results[LOG_SUM_EXP * rows + row];
  const float weight = upstream * (on_target + vocabulary * uniform), shift = upstream * uniform;
  for (int first = threadIdx.x * CHUNK; first < vocabulary; first += ITEMS * STEP) {
    Packed<T> loaded[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) loaded[item] = load<WHOLE>(logits, first + item * STEP, vocabulary);
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const int column = first + item * STEP;
      Chunk chunk = loaded[item].widen();
      UNROLL for (int i = 0; i < CHUNK; ++i) {
        chunk[i] = weight * fast_exp2((chunk[i] - log_sum_exp) * LOG2_E) - shift;
        if (column + i == target) chunk[i] -= upstream * on_target;
      }
      store<WHOLE>(d_logits, column, vocabulary, chunk);
    }
  }
}
