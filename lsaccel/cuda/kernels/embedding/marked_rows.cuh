// Finds the rows that hold an id, without sorting, which would take as long as an embedding's whole gradient.
//
// `marks` counts each id, and has a bit for each SEGMENT of rows that holds it. Those integers do not depend on
// the order of the atomics that make them, and the marked segments are searched in a fixed order. Ids that are
// equal modulo `families` form a family of up to 32, which spreads the frequent ones evenly.
#pragma once

#include <common/common.cuh>

constexpr int LANE_IDS = 16, SEGMENT_LANES = SEGMENT / LANE_IDS;  // a team of these lanes searches a segment
constexpr int MOST_LISTED = 2 * WARP;

DEVICE int lane_index() { return threadIdx.x % WARP; }

// A family's row of `marks`: 32 counts, then `words` words of bits for each member.
template <class Word>
struct Family {
  Word* counts;
  int first_id, families, words;

  DEVICE Family(Word* marks, int index, int families, int words)
      : counts(marks + i64(index) * (WARP * (1 + words))), first_id(index), families(families), words(words) {}
  DEVICE int id(int member) const { return first_id + member * families; }
  DEVICE Word* bits(int member) const { return counts + (WARP + member * words); }
  DEVICE u32 lane_word(int member, int first_word) const {
    return first_word + lane_index() < words ? bits(member)[first_word + lane_index()] : 0;
  }
};

// Each lane that has `bits` left moves one of them to the warp's list, as `entry(bit)`. Returns how many did.
template <class Item, class Entry>
DEVICE int list_one_each(Item* list, u32& bits, Entry entry) {
  const u32 lanes = ballot(bits != 0);
  if (bits) {
    const int bit = 31 - __clz(bits);
    list[__popc(lanes >> lane_index() >> 1)] = entry(bit);
    bits ^= 1u << bit;
  }
  return __popc(lanes);
}

// A lane's ids of a segment are vectors of four, a team apart.
DEVICE u32 lane_row(u32 bit) { return (bit / 4 * SEGMENT_LANES + threadIdx.x % SEGMENT_LANES) * 4 + bit % 4; }

// Which of a lane's ids equal `id`, in the segment that begins at `ids` with `rows` rows to go.
DEVICE u32 search(const int* ids, u32 rows, int id) {
  u32 bits = 0;
  if (rows >= SEGMENT) {
    UNROLL for (int bit = 0; bit < LANE_IDS; bit += 4) {
      const int4 seen = *reinterpret_cast<const int4*>(ids + lane_row(0) + bit * SEGMENT_LANES);
      const int each[4] = {seen.x, seen.y, seen.z, seen.w};
      UNROLL for (int i = 0; i < 4; ++i) {
        if (each[i] == id) bits |= 1u << (bit + i);
      }
    }
  } else {
    _Pragma("unroll 1") for (int bit = 0; bit < LANE_IDS; ++bit) {
      if (lane_row(bit) < rows && ids[lane_row(bit)] == id) bits |= 1u << bit;
    }
  }
  return bits;
}

// A warp's workspace in shared memory. Of 32 words, it may be given one bit in BLOCK_WARPS.
struct RowList {
  unsigned short segments[WARP * 32 / BLOCK_WARPS];
  u32 rows[MOST_LISTED];

  // Lists the rows of `id` in the segments whose bits the lanes get from `word_from(first_word)`. Whenever the
  // list is nearly full, `use(count)` empties it. Returns how many rows it holds at the end.
  template <class WordFrom, class Use>
  DEVICE int fill(const int* ids, u32 all_rows, int words, int id, WordFrom word_from, Use use) {
    int listed = 0;
    _Pragma("unroll 1") for (int first_word = 0; first_word < words; first_word += WARP) {
      int marked = 0;
      for (u32 bits = word_from(first_word); ballot(bits != 0);) {
        marked += list_one_each(segments + marked, bits, [](int bit) { return lane_index() * 32 + bit; });
      }
      sync_warp();
      _Pragma("unroll 1") for (int searched = 0; searched < marked; searched += WARP / SEGMENT_LANES) {
        u32 start = 0, found = 0;
        if (const int index = searched + lane_index() / SEGMENT_LANES; index < marked) {
          start = (first_word * 32 + segments[index]) * SEGMENT;
          found = search(ids + start, all_rows - start, id);
        }
        do {
          if (listed > MOST_LISTED - WARP) {
            sync_warp();
            use(listed);
            sync_warp();
            listed = 0;
          }
          listed += list_one_each(rows + listed, found, [&](int bit) { return start + lane_row(bit); });
        } while (ballot(found != 0));
      }
      sync_warp();
    }
    return listed;
  }
};
