// The book-keeping of beam search. Unfinished sentences fill the first slots, and slot s has the rows from
// s * beam on. ops/decoding/tables.py describes the tables.
#include <decoding/search.cuh>

enum Stop { FIRST_FINISHED, ENOUGH, UNLIKELY, IMPOSSIBLE };

// Opens a step: block s finds the s-th sentence that survived the last one, and gives its choices rows and entries.
KERNEL(THREADS) open_step(const Progress* progress, const int* survivors, const Choice* choices,
                          const float* choice_totals, const Sentence* sentences, const int* choice_entries, int* index,
                          int* slots, int* ids, int* positions, int* parents, int* entries, int* sources, Link* links,
                          float* totals, i64 beam) {
  const Progress now = *progress;
  const int slot = blockIdx.x;
  __shared__ int found, counts[THREADS / WARP];
  if (threadIdx.x == 0) found = -1;
  for (int first = 0, before = 0; first < now.slots && before <= slot && slot < now.remaining; first += THREADS) {
    const int old = first + threadIdx.x;
    const bool survives = old < now.slots && survivors[old] >= 0;
    const u32 votes = ballot(survives);
    if (threadIdx.x % WARP == 0) counts[threadIdx.x / WARP] = __popc(votes);
    __syncthreads();
    int place = before + __popc(votes & ((1u << threadIdx.x % WARP) - 1));
    UNROLL for (int warp = 0; warp < THREADS / WARP; ++warp) {
      place += warp < threadIdx.x / WARP ? counts[warp] : 0;
      before += counts[warp];
    }
    if (survives && place == slot) found = old;
    __syncthreads();
  }
  __syncthreads();
  const int number = found < 0 ? -1 : survivors[found];
  if (threadIdx.x == 0) slots[slot] = number;
  if (threadIdx.x == 0 && slot == 0) *index = now.next_index;
  for (int member = threadIdx.x; member < beam; member += THREADS) {
    const i64 row = slot * beam + member, from = found * beam + member;
    const Choice choice = found < 0 ? Choice{-1, -1} : choices[from];
    const bool live = choice.row >= 0;
    const int entry = live ? now.next_entry + row : -1;
    ids[row] = live ? choice.token : -1, positions[row] = live ? now.next_index : -1;
    parents[row] = choice.row, entries[row] = entry;
    sources[2 * row] = live ? sentences[number].source_begin : 0;
    sources[2 * row + 1] = live ? sentences[number].source_end : 0;
    if (live) links[entry] = {choice.token, choice_entries[from]}, totals[entry] = choice_totals[from];
  }
}

// Closes a step: block s merges the candidates of slot s. Going from the best down, those that end and are among
// the first `beam` are finished, and the first `beam` that do not end go on. Dynamic memory holds 3 * beam floats.
KERNEL(THREADS) close_step(const float* statistics, const float* values, const int* tokens, const int* index,
                           const int* slots, const int* entries, const float* totals, Progress* progress,
                           int* survivors, Choice* choices, float* choice_totals, int* choice_entries,
                           Sentence* sentences, Ending* endings, float2* ending_scores, i64 beam, i64 slices, i64 count,
                           i64 end, i64 stop, i64 prompt, float length_penalty) {
  const int slot = blockIdx.x, number = slots[slot], step = *index;
  const bool leader = threadIdx.x == 0;
  if (leader && slot == 0) progress->next_index = step + 1, progress->slots = gridDim.x;
  if (number < 0) {
    if (leader) survivors[slot] = -1;
    return;
  }
  const i64 first_row = slot * beam;
  const int most_tokens = sentences[number].most_tokens;
  float* by_row = reinterpret_cast<float*>(dynamic_shared());  // the largest logit, the log of the sum, and the total
  for (int member = threadIdx.x; member < beam; member += THREADS) {
    const float* parts = statistics + (first_row + member) * slices * 2;
    const int entry = entries[first_row + member];
    float top = LOWEST, sum = 0.f;
    for (int slice = 0; slice < slices; ++slice) top = fmaxf(top, parts[2 * slice]);
    for (int slice = 0; slice < slices; ++slice) sum += parts[2 * slice + 1] * expf(parts[2 * slice] - top);
    by_row[3 * member] = top, by_row[3 * member + 1] = logf(sum);
    by_row[3 * member + 2] = entry < 0 ? minus_infinity() : totals[entry];
  }
  __syncthreads();

  const int per_row = slices * count, all = beam * per_row;
  values += first_row * per_row, tokens += first_row * per_row;
  const auto after = [&](u64 limit) {
    u64 best = 0;
    for (int candidate = threadIdx.x; candidate < all; candidate += THREADS) {
      const float* row = by_row + candidate / per_row * 3;
      const u64 key = key_of(values[candidate] - row[0] - row[1] + row[2], candidate);
      if (key < limit) best = max(best, key);
    }
    return best;
  };
  endings += number * beam, ending_scores += number * beam;
  const auto worst = [&] {
    int place = 0;
    for (int other = 1; other < beam; ++other) place = ending_scores[other].y <= ending_scores[place].y ? other : place;
    return place;
  };
  const bool at_cap = step + 1 >= most_tokens;
  const float divisor = powf(max(step + 1 - int(prompt), 1), length_penalty);
  int kept = 0, finished = leader ? sentences[number].finished : 0;
  float best_total = 0.f;
  visit_best<THREADS>(after(~u64(0)), after, [&](int rank, u64 key) {
    const int token = tokens[index_in(key)], row = first_row + index_in(key) / per_row;
    const float total = value_in(key);
    if (!at_cap && (token != end || step < prompt)) {
      if (kept == 0) best_total = total;
      if (leader) {
        const i64 to = first_row + kept;
        choices[to] = {row, token}, choice_totals[to] = total, choice_entries[to] = entries[row];
      }
      return ++kept < beam;
    }
    if (leader && rank < beam && (finished < beam || stop != FIRST_FINISHED)) {
      const int place = finished < beam ? finished : worst();
      if (finished < beam || total / divisor > ending_scores[place].y) {
        endings[place] = {entries[row], token, step + 1}, ending_scores[place] = make_float2(total, total / divisor);
      }
      finished = min(finished + 1, int(beam));
    }
    return !at_cap || rank + 1 < beam;
  });
  for (int member = kept + threadIdx.x; member < beam; member += THREADS) choices[first_row + member] = {-1, -1};
  if (!leader) return;
  bool done = kept == 0 || finished == beam;
  if (kept > 0 && finished == beam && stop >= UNLIKELY) {
    const bool longest = stop == IMPOSSIBLE && length_penalty > 0.f;
    const float hope = best_total / (longest ? powf(most_tokens - prompt, length_penalty) : divisor);
    done = !(hope > ending_scores[worst()].y);
  }
  sentences[number].finished = finished;
  survivors[slot] = done ? -1 : number;
  atomicAdd(&progress->next_entry, int(beam));
  if (done) atomicAdd(&progress->remaining, -1);
}

struct Traced { Ending ending; int sentence, offset; };

// Follows each finished hypothesis back to its start, and writes its tokens and their scores from `offset` on.
// With `weights` [entries, most_keys], attention [tokens, width] gets the keys that `columns` [sentences, width]
// name, and zeros where they are negative. A warp takes a hypothesis.
KERNEL(THREADS) trace_back(const Traced* hypotheses, const float* final_totals, const Link* links, const float* totals,
                           const float* weights, const int* columns, i64* tokens, float* token_scores,
                           float* attention, i64 count, i64 most_keys, i64 width) {
  const i64 number = (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP;
  if (number >= count) return;
  const Traced traced = hypotheses[number];
  Link link = {traced.ending.token, traced.ending.entry};
  float total = final_totals[number];
  for (i64 place = i64(traced.offset) + traced.ending.length - 1; place >= traced.offset; --place) {
    const float before = totals[link.parent];
    if (threadIdx.x % WARP == 0) tokens[place] = link.token, token_scores[place] = total - before;
    for (int column = threadIdx.x % WARP; weights && column < width; column += WARP) {
      const int key = columns[traced.sentence * width + column];
      attention[place * width + column] = key < 0 ? 0.f : weights[link.parent * most_keys + key];
    }
    total = before, link = links[link.parent];
  }
}
