// gradient[id] = scale * the sum of dropout(d_y[row]) over the rows with ids[row] == id, for d_y [rows, WIDTH].
//
// `clear_marks` and `mark_rows` prepare embedding/marked_rows.cuh.
// `sum_rows` gives an id more threads the more rows it has:
//   rare      a warp for each PART_CHUNKS chunks of columns, from the FAMILY_BLOCKS blocks of its family
//   common    each of those blocks, afterwards, for SLAB_CHUNKS chunks
//   frequent  each block of one of GROUPS groups, for GROUP_CHUNKS chunks. They take longest, so they come first.
#include <embedding/marked_rows.cuh>
#include <common/random.cuh>

constexpr bool WHOLE = WIDTH % CHUNK == 0;
constexpr int CHUNKS = (WIDTH + CHUNK - 1) / CHUNK;
constexpr int THREADS = BLOCK_WARPS * WARP;
constexpr int PART_CHUNKS = WARP * LANE_CHUNKS, PARTS = (CHUNKS + PART_CHUNKS - 1) / PART_CHUNKS;
constexpr int SLAB_CHUNKS = BLOCK_WARPS * LANE_CHUNKS, FAMILY_BLOCKS = WARP * PARTS / BLOCK_WARPS;
constexpr int GROUP_BLOCKS = (CHUNKS + GROUP_CHUNKS - 1) / GROUP_CHUNKS;
static_assert(WARP % SLAB_CHUNKS == 0 && WARP % GROUP_CHUNKS == 0 && MOST_RARE <= MOST_LISTED - WARP);

KERNEL(THREADS) clear_marks(uint4* marks, i64 count) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index < count) store_vector(marks + index, {});
}

KERNEL(THREADS) mark_rows(const int* ids, u32* marks, i64 rows, i64 vocabulary, i64 padding_index, i64 families,
                          i64 words) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  const int id = row < rows ? ids[row] : -1;
  if (id < 0 || id >= vocabulary || id == padding_index) return;
  const Family<u32> family(marks, id % u32(families), families, words);
  const u32 member = id / u32(families), segment = row / SEGMENT;
  atomicAdd(family.counts + member, 1u);
  atomicOr(family.bits(member) + segment / 32, 1u << segment % 32);
}

struct Problem {
  const T* d_y;
  const int* ids;
  T* gradient;
  u32 rows;
  float scale;
  bool filled;
  Dropout dropout;
  RowList& list;  // the warp's own

  // Teams of LANES lanes take ITEMS listed rows each at a time. A lane has N chunks, LANES apart, from `chunk` on.
  template <int LANES, int ITEMS, int N>
  DEVICE void add_listed(Chunk (&sums)[N], u32 chunk, int listed) const {
    constexpr int TEAMS = WARP / LANES;
    _Pragma("unroll 1") for (int first = lane_index() / LANES; first < listed; first += ITEMS * TEAMS) {
      u64 sources[ITEMS];
      Packed<T> loaded[ITEMS][N];
      UNROLL for (int item = 0; item < ITEMS; ++item) {
        sources[item] = list.rows[min(first + item * TEAMS, listed - 1)];
        UNROLL for (int n = 0; n < N; ++n) {
          loaded[item][n] = load<WHOLE>(d_y + sources[item] * WIDTH, (chunk + n * LANES) * CHUNK, WIDTH);
        }
      }
      UNROLL for (int item = 0; item < ITEMS; ++item) {
        if (first + item * TEAMS >= listed) break;
        UNROLL for (int n = 0; n < N; ++n) {
          Chunk factors = {1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f};
          if (DROPS) factors = dropout.factors(sources[item] * CHUNKS + (chunk + n * LANES));
          const Chunk term = loaded[item][n].widen();
          UNROLL for (int i = 0; i < CHUNK; ++i) sums[n][i] += factors[i] * term[i];
        }
      }
    }
  }

  template <int N>
  DEVICE void write(int id, u32 chunk, Chunk (&sums)[N]) const {
    T* row = gradient + i64(id) * WIDTH;
    UNROLL for (int i = 0; i < N * CHUNK; ++i) sums[i / CHUNK][i % CHUNK] *= scale;
    if (filled) {
      UNROLL for (int n = 0; n < N; ++n) {
        const Chunk earlier = load<WHOLE>(row, (chunk + n * WARP) * CHUNK, WIDTH).widen();
        UNROLL for (int i = 0; i < CHUNK; ++i) sums[n][i] += earlier[i];
      }
    }
    UNROLL for (int n = 0; n < N; ++n) store<WHOLE>(row, (chunk + n * WARP) * CHUNK, WIDTH, sums[n]);
  }

  // With one warp, sums a part of the columns for a member, if it is rare.
  DEVICE void sum_part(const Family<const u32>& family, int member, int part) const {
    const u32 count = family.counts[member], first_words = family.lane_word(member, 0);
    if (count > MOST_RARE || (filled && !count)) return;
    const auto word_from = [&](int first) { return first ? family.lane_word(member, first) : first_words; };
    const int listed = list.fill(ids, rows, family.words, family.id(member), word_from, [](int) {});
    if (const int column = part * PART_CHUNKS * CHUNK; WHOLE && lane_index() < listed) {
      const int bytes = min(PART_CHUNKS * CHUNK, WIDTH - column) * sizeof(T);
      prefetch(d_y + u64(list.rows[lane_index()]) * WIDTH + column, bytes);
    }
    Chunk sums[LANE_CHUNKS] = {};
    add_listed<WARP, 1>(sums, part * PART_CHUNKS + lane_index(), listed);
    write(family.id(member), part * PART_CHUNKS + lane_index(), sums);
  }

  // With the whole block, sums a slab of LANES chunks for each of the `members`, a set of bits.
  template <int LANES>
  DEVICE void sum_slab(const Family<const u32>& family, u32 members, int slab, Packed<float>* team_sums) const {
    const u32 chunk = slab * LANES + threadIdx.x % LANES;
    const u32 warps_share = ~0u / ((1u << BLOCK_WARPS) - 1) << threadIdx.x / WARP;
    for (; members; members &= members - 1) {
      const int member = __ffs(members) - 1;
      Chunk sums[1] = {};
      const auto word_from = [&](int first) { return family.lane_word(member, first) & warps_share; };
      const auto add = [&](int listed) { add_listed<LANES, SLAB_ITEMS>(sums, chunk, listed); };
      add(list.fill(ids, rows, family.words, family.id(member), word_from, add));
      team_sums[threadIdx.x] = narrow<float>(sums[0]);
      __syncthreads();
      if (threadIdx.x < LANES) {
        _Pragma("unroll 4") for (int other = threadIdx.x + LANES; other < THREADS; other += LANES) {
          const Chunk more = team_sums[other].widen();
          UNROLL for (int i = 0; i < CHUNK; ++i) sums[0][i] += more[i];
        }
        write(family.id(member), chunk, sums);
      }
      __syncthreads();
    }
  }
};

KERNEL(THREADS, MIN_BLOCKS)
sum_rows(const T* d_y, const int* ids, const u32* marks, T* gradient, i64 rows, i64 vocabulary, i64 padding_index,
         i64 families, i64 words, i64 most_common, i64 filled, float scale, const u64* seed, i64 site, float rate) {
  __shared__ Packed<float> team_sums[THREADS];
  __shared__ RowList lists[BLOCK_WARPS];
  const int warp = threadIdx.x / WARP;
  const Problem problem = {d_y, ids, gradient, u32(rows), scale, filled != 0, Dropout(seed, site, rate), lists[warp]};
  const auto family_at = [&](int index) { return Family<const u32>(marks, index, families, words); };

  if (blockIdx.x >= GROUPS * GROUP_BLOCKS) {
    const u32 index = blockIdx.x - GROUPS * GROUP_BLOCKS;
    const u32 block = index % FAMILY_BLOCKS, own = block * BLOCK_WARPS + warp;
    const Family<const u32> family = family_at(index / FAMILY_BLOCKS);
    const u32 count = family.counts[lane_index()];
    if (family.id(own / PARTS) < vocabulary) problem.sum_part(family, own / PARTS, own % PARTS);
    const u32 common = ballot(count > MOST_RARE && count <= most_common);
    problem.sum_slab<SLAB_CHUNKS>(family, common, block, team_sums);
    return;
  }

  // A group serves every GROUPS-th family. Most have nothing to do, so a thread looks at several counts at once.
  constexpr int AT_ONCE = 8;
  const int group = blockIdx.x / GROUP_BLOCKS;
  for (int first = group; first < families; first += AT_ONCE * BLOCK_WARPS * GROUPS) {
    u32 most = 0;
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int index = first + (i * BLOCK_WARPS + warp) * GROUPS;
      most = max(most, family_at(index < families ? index : first).counts[lane_index()]);
    }
    if (!__syncthreads_or(most > most_common)) continue;
    for (int index = first; index < min(first + AT_ONCE * BLOCK_WARPS * GROUPS, int(families)); index += GROUPS) {
      const u32 frequent = ballot(family_at(index).counts[lane_index()] > most_common);
      problem.sum_slab<GROUP_CHUNKS>(family_at(index), frequent, blockIdx.x % GROUP_BLOCKS, team_sums);
    }
  }
}
