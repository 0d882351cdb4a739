// The emulator's version of lsaccel/cuda/kernels/common/warpgroup.cuh. A product runs only when it is waited for,
// so a result that is read too early is stale, and so is a window that is freed too early.
#pragma once

#include <common/tensor_core.cuh>

static_assert(__CUDA_ARCH__ == 900, "these instructions exist on sm_90 only");

struct SwizzledMatrix {
  const unsigned char* first;

  static SwizzledMatrix at(const void* shared) {
    if (shared_address(shared) % 1024) emulator::fail("a swizzled matrix must be aligned to 1,024 bytes");
    return {static_cast<const unsigned char*>(shared)};
  }

  SwizzledMatrix from(int row, int chunk) const { return {first + 128 * row + 16 * chunk}; }

  template <class E>
  float element(int row, int column) const {
    const size_t address = size_t(first) + 128 * row + sizeof(E) * column;
    return to_float(*reinterpret_cast<const E*>(address ^ (address >> 3 & 0x70)));
  }
};

namespace emulator {

struct Product {
  void (*run)(const Product&);
  float (*c)[4];
  Fragment a[4];  // of the four lanes that hold this lane's rows
  SwizzledMatrix b;
  bool accumulate;
  int batch;
};

// Each thread's products in flight. The poison that a block starts with makes every count -1.
struct Products {
  static constexpr int MOST = 16;
  Product queue[MOST];
  int last_started, last_done, last_batch, open;
};
static Products products[640];

template <class E, bool TRANSPOSED>
void run_product(const Product& product) {
  float a[2][16];
  for (int row = 0; row < 2; ++row) {
    for (int k = 0; k < 16; ++k) {
      a[row][k] = to_float(reinterpret_cast<const E*>(&product.a[k % 8 / 2].words[k / 8 * 2 + row])[k % 2]);
    }
  }
  for (int i = 0; i < 16; ++i) {
    const int column = i / 2 * 8 + lane() % 4 * 2 + i % 2;
    float &top = product.c[i / 2][i % 2], &bottom = product.c[i / 2][2 + i % 2];
    if (!product.accumulate) top = bottom = 0.f;
    for (int k = 0; k < 16; ++k) {
      const float b = TRANSPOSED ? product.b.element<E>(column, k) : product.b.element<E>(k, column);
      top += a[0][k] * b, bottom += a[1][k] * b;
    }
  }
}

}  // namespace emulator

template <class E, bool TRANSPOSED>
DEVICE void start_product(float (&c)[8][4], const Fragment& a, SwizzledMatrix b, bool accumulate) {
  emulator::Products& own = emulator::products[threadIdx.x];
  if (own.open != 1) emulator::fail("a product outside a batch");
  if (++own.last_started - own.last_done > own.MOST) emulator::fail("too many products in flight");
  const Fragment* quad = emulator::warp_exchange(a) + emulator::lane() / 4 * 4;
  own.queue[own.last_started % own.MOST] = {
      emulator::run_product<E, TRANSPOSED>, c, {quad[0], quad[1], quad[2], quad[3]}, b, accumulate, own.last_batch + 1};
}

DEVICE void begin_batch() { emulator::products[threadIdx.x].open = 1; }
DEVICE void end_batch() { emulator::products[threadIdx.x].open = 0, ++emulator::products[threadIdx.x].last_batch; }

template <int STILL_RUNNING>
DEVICE void wait_for_batches() {
  for (emulator::Products& own = emulator::products[threadIdx.x]; own.last_done < own.last_started; ++own.last_done) {
    const emulator::Product& next = own.queue[(own.last_done + 1) % own.MOST];
    if (next.batch > own.last_batch - STILL_RUNNING) break;
    next.run(next);
  }
}

DEVICE void pin(float&) {}
DEVICE void pin(u32&) {}
DEVICE void show_writes_to_products() {}
template <int COUNT> DEVICE void lower_registers() {}
template <int COUNT> DEVICE void raise_registers() {}

DEVICE void copy_or_clear_async(void* shared, const void* global, bool wanted) {
  static constexpr uint4 ZEROS = {};
  copy_async(shared, wanted ? global : &ZEROS, true);
}

struct alignas(8) PhaseBarrier {
  short arrivals, missing;
  u32 phase;

  void initialize(int count) { arrivals = missing = count, phase = 0; }

  void count_arrival() {
    if (arrivals <= 0) emulator::fail("a barrier is not initialised");
    if (--missing == 0) missing = arrivals, ++phase;
    emulator::note_progress();
  }

  void arrive() {
    sync_warp();
    if (emulator::lane() == 0) count_arrival();
  }

  void arrive_after_copies() { wait_for_copies(), count_arrival(); }

  void wait(u32 wanted) {
    while (ballot(phase % 2 == wanted % 2)) emulator::wait_for_progress();
    if (phase != wanted + 1) emulator::fail("a barrier is more than one phase away from a warp that waits for it");
  }
};
