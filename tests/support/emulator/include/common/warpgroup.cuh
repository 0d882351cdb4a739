// The emulator's version of lsaccel/cuda/kernels/common/warpgroup.cuh. A product runs only when it is waited for,
// so a result that is read too early is stale, and so is a window that is freed too early.
#pragma once

#include <common/tensor_core.cuh>

static_assert(__CUDA_ARCH__ == 900, "these instructions exist on sm_90 only");

struct E4M3;
struct E5M2;

struct SwizzledMatrix {
  const unsigned char* first;

  static SwizzledMatrix at(const void* shared) {
    if (shared_address(shared) % 1024) emulator::fail("a swizzled matrix must be aligned to 1,024 bytes");
    return {static_cast<const unsigned char*>(shared)};
  }

  SwizzledMatrix from(int row, int chunk) const { return {first + 128 * row + 16 * chunk}; }

  template <class E>
  E& at_place(int row, int column) const {
    const size_t address = size_t(first) + 128 * (row + column / 64 * 64) + sizeof(E) * (column % 64);
    return *reinterpret_cast<E*>(address ^ (address >> 3 & 0x70));
  }

  template <class E>
  float element(int row, int column) const { return to_float(at_place<E>(row, column)); }
};

namespace emulator {

struct Product {
  void (*run)(const Product&);
  float (*c)[4];
  Fragment a[4];  // of the four lanes that hold this lane's rows
  SwizzledMatrix b;
  bool accumulate;
  SwizzledMatrix shared_a;  // in the place of `a`, for a wide product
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
void add_terms(const Product& product, const float (&a)[2][16], int columns) {
  for (int i = 0; i < columns / 4; ++i) {
    const int column = i / 2 * 8 + lane() % 4 * 2 + i % 2;
    float &top = product.c[i / 2][i % 2], &bottom = product.c[i / 2][2 + i % 2];
    if (!product.accumulate) top = bottom = 0.f;
    for (int k = 0; k < 16; ++k) {
      const float b = TRANSPOSED ? product.b.element<E>(column, k) : product.b.element<E>(k, column);
      top += a[0][k] * b, bottom += a[1][k] * b;
    }
  }
}

template <class E, bool TRANSPOSED>
void run_product(const Product& product) {
  float a[2][16];
  for (int row = 0; row < 2; ++row) {
    for (int k = 0; k < 16; ++k) {
      a[row][k] = to_float(reinterpret_cast<const E*>(&product.a[k % 8 / 2].words[k / 8 * 2 + row])[k % 2]);
    }
  }
  add_terms<E, TRANSPOSED>(product, a, 64);
}

template <class E, bool A_TERMS_DOWN, bool B_TERMS_DOWN>
void run_wide_product(const Product& product) {
  float a[2][16];
  for (int i = 0; i < 32; ++i) {
    const int row = threadIdx.x / WARP % 4 * 16 + i / 16 * 8 + lane() / 4, k = i % 16;
    a[i / 16][k] = A_TERMS_DOWN ? product.shared_a.element<E>(k, row) : product.shared_a.element<E>(row, k);
  }
  add_terms<E, !B_TERMS_DOWN>(product, a, 256);
}

template <int MANTISSA, int BIAS>
float from_fp8(unsigned char byte) {
  const int exponent = (byte & 0x7f) >> MANTISSA, steps = (byte & ((1 << MANTISSA) - 1)) + (exponent ? 1 << MANTISSA : 0);
  const float size = steps * __int_as_float((max(exponent, 1) - BIAS - MANTISSA + 127) << 23);
  return (byte & 0x7f) == 0x7f ? not_a_number() : byte & 0x80 ? -size : size;
}

template <bool A_IS_E5M2>
void run_fp8_product(const Product& product) {
  const auto byte = [](SwizzledMatrix m, int row, int k) { return (unsigned char)(m.at_place<short>(row, k / 2) >> k % 2 * 8); };
  float a[2][32];
  for (int i = 0; i < 64; ++i) {
    const unsigned char own = byte(product.shared_a, threadIdx.x / WARP % 4 * 16 + i / 32 * 8 + lane() / 4, i % 32);
    a[i / 32][i % 32] = A_IS_E5M2 ? from_fp8<2, 15>(own) : from_fp8<3, 7>(own);
  }
  for (int i = 0; i < 64; ++i) {
    float &top = product.c[i / 2][i % 2], &bottom = product.c[i / 2][2 + i % 2];
    if (!product.accumulate) top = bottom = 0.f;
    for (int k = 0; k < 32; ++k) {
      const float b = from_fp8<3, 7>(byte(product.b, i / 2 * 8 + lane() % 4 * 2 + i % 2, k));
      top += a[0][k] * b, bottom += a[1][k] * b;
    }
  }
}

inline void start(Product product) {
  Products& own = products[threadIdx.x];
  if (own.open != 1) fail("a product outside a batch");
  if (++own.last_started - own.last_done > own.MOST) fail("too many products in flight");
  product.batch = own.last_batch + 1;
  own.queue[own.last_started % own.MOST] = product;
}

}  // namespace emulator

template <class E, bool TRANSPOSED>
DEVICE void start_product(float (&c)[8][4], const Fragment& a, SwizzledMatrix b, bool accumulate) {
  const Fragment* quad = emulator::warp_exchange(a) + emulator::lane() / 4 * 4;
  emulator::start({emulator::run_product<E, TRANSPOSED>, c, {quad[0], quad[1], quad[2], quad[3]}, b, accumulate});
}

template <class E, bool A_TERMS_DOWN, bool B_TERMS_DOWN>
DEVICE void start_wide_product(float (&c)[32][4], SwizzledMatrix a, SwizzledMatrix b, bool accumulate) {
  if constexpr (__is_same(E, E4M3) || __is_same(E, E5M2)) {
    emulator::start({emulator::run_fp8_product<__is_same(E, E5M2)>, c, {}, b, accumulate, a});
  } else {
    emulator::start({emulator::run_wide_product<E, A_TERMS_DOWN, B_TERMS_DOWN>, c, {}, b, accumulate, a});
  }
}

template <class E>
DEVICE u32 pack_relu(float x, float y) { return pack<E>(x < 0.f ? 0.f : x, y < 0.f ? 0.f : y); }
DEVICE u32 positive_halves(u32 word) { return (short(word) > 0) | (short(word >> 16) > 0) << 16; }

DEVICE u32 halves_below(u32 word, u32 limits) { return (word % 65536 < limits % 65536) | (word >> 16 < limits >> 16) << 16; }

DEVICE void store_matrices(void* row, const Fragment& f) {
  emulator::expect_shared_row(row);
  const Fragment* quad = emulator::warp_exchange(f) + emulator::lane() % 8 * 4;
  for (int i = 0; i < 4; ++i) static_cast<u32*>(row)[i] = quad[i].words[emulator::lane() / 8];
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
