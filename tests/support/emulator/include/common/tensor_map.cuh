// The emulator's version of lsaccel/cuda/kernels/common/tensor_map.cuh. Blocks run one after another, so each does
// its partner's part too. A load lands at once, and a store reads its box only when it is waited for.
#pragma once

#include <common/warpgroup.cuh>

struct TensorMap {
  struct Layout {
    unsigned short* elements;
    i64 rows, columns, box_rows;
  };
  const Layout* layout;

  // Calls `visit(in the box, in the matrix or null)` for each element.
  template <class Visit>
  void for_each(const void* shared, int first_row, int first_column, Visit visit) const {
    if (size_t(layout->elements) % 16 || layout->columns % 8) emulator::fail("a tensor map needs rows of whole chunks");
    const SwizzledMatrix box = SwizzledMatrix::at(shared);
    for (int i = 0; i < layout->box_rows * 64; ++i) {
      const i64 row = first_row + i / 64, column = first_column + i % 64;
      const bool inside = row < layout->rows && column < layout->columns;
      visit(box.at_place<unsigned short>(i / 64, i % 64), inside ? layout->elements + row * layout->columns + column : nullptr);
    }
  }
};
#define TENSOR_MAP const TensorMap
#define IN_PAIRS

DEVICE void sync_pair() {
  if (gridDim.x % 2) emulator::fail("pairs need an even number of blocks");
  __syncthreads();
}

DEVICE void arrive_in_pair(PhaseBarrier& barrier) { barrier.arrive(), barrier.arrive(); }

// Each kilobyte counts as an arrival.
DEVICE void expect_bytes(PhaseBarrier& barrier, u32 bytes) { barrier.missing += bytes / 1024, barrier.count_arrival(); }

DEVICE void load_box(void* shared, const TensorMap& map, int row, int column, PhaseBarrier& barrier) {
  map.for_each(shared, row, column, [](unsigned short& to, unsigned short* from) { to = from ? *from : 0; });
  for (int rows = 0; rows < map.layout->box_rows; rows += 8) barrier.count_arrival();
}

DEVICE void load_box_for_pair(void* shared, const TensorMap& map, int row, int column, PhaseBarrier& barrier, int) {
  load_box(shared, map, row, column, barrier);
}

namespace emulator {

// Each warp's stores in flight. The poison that a block starts with makes both counts -1.
struct Stores {
  static constexpr int MOST = 8;
  struct { const void* shared; TensorMap map; int row, column; } queue[MOST];
  int last_started, last_done;
};
static Stores stores[32];

}  // namespace emulator

DEVICE void store_box(const void* shared, const TensorMap& map, int row, int column) {
  emulator::Stores& own = emulator::stores[threadIdx.x / WARP];
  if (++own.last_started - own.last_done > own.MOST) emulator::fail("too many stores in flight");
  own.queue[own.last_started % own.MOST] = {shared, map, row, column};
}

template <int PENDING>
DEVICE void wait_for_stores() {
  for (emulator::Stores& own = emulator::stores[threadIdx.x / WARP]; own.last_done < own.last_started - PENDING;) {
    const auto& next = own.queue[++own.last_done % own.MOST];
    next.map.for_each(next.shared, next.row, next.column, [](unsigned short& from, unsigned short* to) {
      if (to) *to = from;
    });
  }
}
