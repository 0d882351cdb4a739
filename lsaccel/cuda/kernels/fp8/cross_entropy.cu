// The gradient of rowwise/cross_entropy.cu's loss for `width` columns of logits [rows, vocabulary], from `first` on:
// d_loss * ((on_target + vocabulary * uniform) * softmax - uniform - on_target at the target).
// It is written only in FP8, as fp8/cast.cuh describes.
#include <fp8/cast.cuh>

constexpr int LOG_SUM_EXP = 3;  // its row in the forward pass's results

struct LossGradient : Plain {
  const int* targets;
  const float* log_sum_exps;
  float d_loss, on_target, uniform;
  int first;
  i64 ignore_index;
  struct Held : Plain::Held { int targets[SQUARE]; float log_sum_exps[SQUARE]; };

  // No element exceeds `d_loss`, and the many small ones need all the range beneath it.
  template <class Format>
  DEVICE int guess_exponent() const { return exponent_for(d_loss, Format::MEASURED); }

  DEVICE void read(Held& held, int i, int row, int column) const {
    held.x[i] = chunk_of(x, row, column);
    if (row < rows) held.targets[i] = targets[row], held.log_sum_exps[i] = log_sum_exps[row];
  }
  DEVICE Chunk value(Held& held, int i, int row, int column) const {
    const int target = held.targets[i], place = target - first - column;
    if (target == ignore_index) return {};
    const float upstream = target >= 0 && target < stride ? d_loss : not_a_number();
    const float weight = upstream * (on_target + stride * uniform), shift = upstream * uniform;
    Chunk chunk = held.x[i].widen();
    UNROLL for (int j = 0; j < CHUNK; ++j) {
      chunk[j] = weight * fast_exp2((chunk[j] - held.log_sum_exps[i]) * LOG2_E) - shift;
    }
    if (u32(place) < CHUNK) {
      UNROLL for (int j = 0; j < CHUNK; ++j) chunk[j] -= j == place ? upstream * on_target : 0.f;
    }
    return chunk;
  }
};

KERNEL(THREADS, RESIDENT)
cast_loss_gradient(const T* logits, const float* d_loss, const int* targets, const float* results, i64 first,
                   i64 vocabulary, i64 ignore_index, float on_target, float uniform, CAST_PARAMETERS) {
  const Plain plain = {logits + first, int(rows), int(width), int(vocabulary)};
  const float* log_sum_exps = results + LOG_SUM_EXP * rows;
  cast<true>(LossGradient{plain, targets, log_sum_exps, *d_loss, on_target, uniform, int(first), ignore_index},
             CAST_ARGUMENTS);
}
