// The emulator's version of lsaccel/cuda/kernels/common/tensor_core.cuh.
#pragma once

#include <common/common.cuh>

static_assert(__CUDA_ARCH__ >= 750, "these instructions need sm_75");

struct Fragment { u32 words[4]; };

DEVICE u32 shared_address(const void* pointer) { return u32(size_t(pointer)); }

namespace emulator {

inline void expect_shared_row(const void* row) {
  const i64 offset = static_cast<const unsigned char*>(row) - shared_memory;
  if (offset < 0 || offset >= 1 << 18 || offset % 16) fail("expected 16 aligned bytes of dynamic shared memory");
}

struct MatrixRow { unsigned short elements[8]; };

inline const MatrixRow* exchange_rows(const void* row) {
  expect_shared_row(row);
  return warp_exchange(*static_cast<const MatrixRow*>(row));
}

// Until its thread waits, a copy's destination holds this, and not the data.
struct PendingCopy {
  const void* source;
  int previous;
  u32 poison;
};

// Each thread's latest pending copy, as an offset in shared memory. The poison that a block starts with means none.
static int latest_copy[1024];

// The same for each of a thread's committed groups, the latest first.
constexpr int MOST_GROUPS = 8;
static int committed[1024][MOST_GROUPS];

inline void finish_copies(int& latest) {
  while (latest >= 0) {
    void* destination = shared_memory + latest;
    const auto copy = *static_cast<PendingCopy*>(destination);
    memcpy(destination, copy.source, 16);
    latest = copy.previous;
  }
}

}  // namespace emulator

DEVICE Fragment load_matrices(const void* row) {
  const emulator::MatrixRow* rows = emulator::exchange_rows(row);
  const int lane = emulator::lane();
  Fragment f;
  for (int m = 0; m < 4; ++m) {
    const unsigned short* pair = rows[8 * m + lane / 4].elements + lane % 4 * 2;
    f.words[m] = pair[0] | u32(pair[1]) << 16;
  }
  return f;
}

DEVICE Fragment load_matrices_transposed(const void* row) {
  const emulator::MatrixRow* rows = emulator::exchange_rows(row);
  const int lane = emulator::lane();
  Fragment f;
  for (int m = 0; m < 4; ++m) {
    const emulator::MatrixRow* pair = rows + 8 * m + lane % 4 * 2;
    f.words[m] = pair[0].elements[lane / 4] | u32(pair[1].elements[lane / 4]) << 16;
  }
  return f;
}

DEVICE u32 transpose_matrix(u32 word) {
  const u32* words = emulator::warp_exchange(word);
  const int row = emulator::lane() % 4 * 2, column = emulator::lane() / 4;
  const auto element = [&](int r) { return words[4 * r + column / 2] >> column % 2 * 16 & 0xffffu; };
  return element(row) | element(row + 1) << 16;
}

template <class E>
DEVICE void multiply_add(float (&c)[4], const Fragment& a, u32 b0, u32 b1) {
  static_assert(__CUDA_ARCH__ >= 800 || __is_same(E, __half), "bf16 products need sm_80");
  struct Operands { float top[4], bottom[4], b[4]; };
  const u32 words[] = {a.words[0], a.words[2], a.words[1], a.words[3], b0, b1};
  float widened[12];
  for (int i = 0; i < 12; ++i) widened[i] = to_float(reinterpret_cast<const E*>(words)[i]);
  const Operands* all = emulator::warp_exchange(__builtin_bit_cast(Operands, widened));
  const int lane = emulator::lane();
  const Operands *row = all + lane / 4 * 4, *left = all + lane % 4 * 8, *right = left + 4;
  for (int part = 0; part < 4; ++part) {
    for (int i = 0; i < 4; ++i) {
      c[0] += row[part].top[i] * left[part].b[i];
      c[1] += row[part].top[i] * right[part].b[i];
      c[2] += row[part].bottom[i] * left[part].b[i];
      c[3] += row[part].bottom[i] * right[part].b[i];
    }
  }
}

DEVICE void multiply_add_tf32(float (&c)[4], const Fragment& a, u32 b0, u32 b1) {
  struct Operands { float top[2], bottom[2], b[2]; };
  u32 words[] = {a.words[0], a.words[2], a.words[1], a.words[3], b0, b1};
  for (u32& word : words) word &= 0xffffe000u;
  const Operands* all = emulator::warp_exchange(__builtin_bit_cast(Operands, words));
  const int lane = emulator::lane();
  const Operands *row = all + lane / 4 * 4, *left = all + lane % 4 * 8, *right = left + 4;
  for (int part = 0; part < 4; ++part) {
    for (int i = 0; i < 2; ++i) {
      c[0] += row[part].top[i] * left[part].b[i];
      c[1] += row[part].top[i] * right[part].b[i];
      c[2] += row[part].bottom[i] * left[part].b[i];
      c[3] += row[part].bottom[i] * right[part].b[i];
    }
  }
}

DEVICE void copy_async(void* shared, const void* global, bool wanted) {
  if (!wanted) return;
  emulator::expect_shared_row(shared);
  if (reinterpret_cast<size_t>(global) % 16) emulator::fail("copy_async from a misaligned address");
  int& latest = emulator::latest_copy[threadIdx.x];
  *static_cast<emulator::PendingCopy*>(shared) = {global, latest, ~0u};
  latest = static_cast<unsigned char*>(shared) - emulator::shared_memory;
}

DEVICE void copy_async_or_clear(void* shared, const void* global, bool wanted) {
  static const uint4 zeros = {};
  copy_async(shared, wanted ? global : &zeros, true);
}

DEVICE void commit_copies() {
  int* groups = emulator::committed[threadIdx.x];
  emulator::finish_copies(groups[emulator::MOST_GROUPS - 1]);
  for (int i = emulator::MOST_GROUPS - 1; i > 0; --i) groups[i] = groups[i - 1];
  groups[0] = emulator::latest_copy[threadIdx.x];
  emulator::latest_copy[threadIdx.x] = -1;
}

template <int PENDING>
DEVICE void wait_for_commits() {
  for (int i = emulator::MOST_GROUPS - 1; i >= PENDING; --i) emulator::finish_copies(emulator::committed[threadIdx.x][i]);
}

DEVICE void wait_for_copies() {
  commit_copies();
  wait_for_commits<0>();
}

#define EMULATOR_WARP_FOLD(name, type, step)          \
  DEVICE type name(type value) {                      \
    const type* all = emulator::warp_exchange(value); \
    for (int i = 0; i < WARP; ++i) value = step;      \
    return value;                                     \
  }
EMULATOR_WARP_FOLD(warp_min, int, min(value, all[i]))
EMULATOR_WARP_FOLD(warp_max, int, max(value, all[i]))
EMULATOR_WARP_FOLD(warp_or, u32, value | all[i])
