// product/relu.cu with factors and results in FP8. Each factor's rows have 128 * STEPS terms, and the result is written
// by rows and by columns, as in fp8/cast.cuh.
//
// It too takes two launches. In the first, every block guesses the scale from the first step of the first tile. The
// second compares that guess with the true maximum, and multiplies again if it did not fit.
#include <fp8/scales.cuh>
#include <product/relu.cuh>

// A tile in FP8 on its way out, in both layouts, each a SwizzledMatrix. A spare warp sends it.
struct OutgoingBytes {
  static constexpr int ROW_BYTES = 128, HALVES = TILE_WIDTH / ROW_BYTES;
  u8 by_rows[HALVES][TILE_HEIGHT * ROW_BYTES], by_columns[TILE_WIDTH * ROW_BYTES];
  float sampled[TILE_WARPS];
  PhaseBarrier all_sampled, written, sent;

  DEVICE void initialize() { all_sampled.initialize(TILE_WARPS), written.initialize(TILE_WARPS), sent.initialize(1); }

  // `rounded(row, chunk)` gives the first neighbour of `chunk` and of `chunk + 8`, and then the second of each.
  template <class Rounded>
  DEVICE void write(u32 turn, Rounded rounded) {
    const int lane = lane_index();
    sent.wait(turn - 1);
    UNROLL for (int i = 0; i < TILE_CHUNKS; ++i) {
      const int row = i % 2, chunk = i / 2 % 8, half = i / 16;
      const u32 bytes = rounded(row, 16 * half + chunk);
      UNROLL for (int later = 0; later < 2; ++later) {
        u8* place = swizzled(by_rows[half], TileShare::row_in_tile(row), chunk / 2 + 4 * later);
        const u32 neighbours = pick_bytes(bytes, 0, later ? 0x31 : 0x20);
        reinterpret_cast<unsigned short*>(place + chunk % 2 * CHUNK)[lane % 4] = neighbours;
      }
    }
    sync_warp();
    transpose(threadIdx.x / WARP, lane / 8, lane % 8);
    show_writes_to_products();
    written.arrive();
  }

  // Matrices have 16-bit elements. The rows that two of them take are chosen so that a lane gets four in a run.
  DEVICE void transpose(int warp, int matrix, int line) {
    const int row = warp * WARP_ROWS + line / 2 * 4 + matrix % 2 * 2 + line % 2;
    UNROLL for (int i = 0; i < TILE_WIDTH / 16; i += 2) {
      const auto [w] = load_matrices_transposed(swizzled(by_rows[i / 8], row, i % 8 + matrix / 2));
      const Fragment columns = {pick_bytes(w[0], w[1], 0x6420), pick_bytes(w[0], w[1], 0x7531),
                                pick_bytes(w[2], w[3], 0x6420), pick_bytes(w[2], w[3], 0x7531)};
      store_matrices(swizzled(by_columns, 16 * (i + matrix / 2) + 2 * line + matrix % 2, warp), columns);
    }
  }

  DEVICE void send(u32 turn, const TensorMap& rows_map, const TensorMap& columns_map, int first_row) {
    written.wait(turn);
    if (lane_index() == 0) {
      // A tensor map counts two bytes as an element.
      UNROLL for (int i = 0; i < HALVES; ++i) store_box(by_rows[i], rows_map, first_row, first_column() / 2 + i * BOX);
      store_box(by_columns, columns_map, first_column(), first_row / 2);
      wait_for_stores<0>();
    }
    sent.arrive();
  }
};

// `notes` has the guessed exponent, then each warp's largest magnitude. `scale` is null in the first launch.
#define PARAMETERS                                                                                   \
  TENSOR_MAP a, TENSOR_MAP b, TENSOR_MAP by_rows, TENSOR_MAP by_columns, float *notes, float *scale, \
      const float *a_scale, const float *b_scale, i64 rows
#define ARGUMENTS a, b, by_rows, by_columns, notes, scale, a_scale, b_scale, rows

// For the second launch: settles the scale, and says whether the first launch's results stand.
template <class Format>
DEVICE bool stands(const float* notes, float* scale, int& exponent) {
  __shared__ float scratch[BLOCK_THREADS / WARP];
  float largest[1] = {};
  for (int i = threadIdx.x; i < gridDim.x * gridDim.y * TILE_WARPS; i += BLOCK_THREADS) {
    largest[0] = max_or_nan(largest[0], notes[1 + i]);
  }
  const int guessed = int(notes[0]);
  group_reduce<BLOCK_THREADS>(largest, MaxOrNan(), scratch);
  exponent = settle<Format>(guessed, largest[0]);
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) *scale = scale_for(exponent, largest[0]);
  return exponent == guessed;
}

template <class Format, class Pipeline>
DEVICE int guess_exponent(Pipeline& pipeline, float factor) {
  OutgoingBytes& outgoing = pipeline.shared.outgoing;
  TileShare sample;
  pipeline.multiply(sample, 1);
  float largest = 0.f;
  UNROLL for (int i = 0; i < TILE_CHUNKS; ++i) largest = max_or_nan(largest, fabsf(sample.at(i % 2, i, 0)));
  largest = warp_reduce(largest, MaxOrNan());
  if (lane_index() == 0) outgoing.sampled[pipeline.warp] = largest;
  outgoing.all_sampled.arrive(), outgoing.all_sampled.wait(0);
  for (const float other : outgoing.sampled) largest = max_or_nan(largest, other);
  return exponent_for(largest * factor * sqrtf(float(STEPS)), Format::GUESSED);
}

// `compute(pipeline, factor, exponent)` makes the block's tiles, and returns the largest magnitude that it has rounded.
// A product times `factor` is a value, and that over two to the `exponent` is what it rounds.
template <class Format, class Compute>
DEVICE void run(const TensorMap& a, const TensorMap& b, const TensorMap& by_rows, const TensorMap& by_columns,
                float* notes, float* scale, const float* a_scale, const float* b_scale, int rows, float keep_scale,
                const Dropout& drawn, Compute compute) {
  int exponent = 0;
  if (scale && stands<Format>(notes, scale, exponent)) return;
  Pipeline<Format, false, false, WithMask<OutgoingBytes>> pipeline;
  const auto feed = [&] {
    if (!scale) pipeline.load(a, b, 0, 0, 1);
    for_each_tile(rows, [&](int first_row) { pipeline.load(a, b, first_row, first_column(), STEPS); });
  };
  // The last assistant has the fewest draws, and sends each tile once it has made those for the next.
  const auto assist = [&](int assistant) {
    auto& outgoing = pipeline.shared.outgoing;
    u32 turn = 0;
    const auto send_previous = [&] {
      const int first_row = (blockIdx.x + (turn - 1) * gridDim.x) * TILE_HEIGHT;
      if (turn > 0 && assistant == ASSISTANTS - 1) outgoing.send(turn - 1, by_rows, by_columns, first_row);
    };
    for_each_tile(rows, [&](int first_row) {
      outgoing.mask.draw(drawn, turn, first_row, assistant);
      send_previous();
      ++turn;
    });
    send_previous();
  };
  pipeline.run(feed, [&] {
    const float factor = *a_scale * *b_scale * keep_scale;
    if (!scale) exponent = guess_exponent<Format>(pipeline, factor);
    const float largest = warp_reduce(compute(pipeline, factor, exponent), MaxOrNan()) * power_of_two(exponent);
    if (scale || lane_index() > 0) return;
    const int note = (blockIdx.y * gridDim.x + blockIdx.x) * TILE_WARPS + pipeline.warp;
    notes[1 + note] = largest;
    if (note == 0) notes[0] = exponent;
  }, assist);
}

KERNEL(BLOCK_THREADS, 1) IN_PAIRS
fp8_product_with_relu(PARAMETERS, uint2* passed, const T* bias, const u64* seed, i64 site, float rate) {
  const Dropout dropout(seed, site, rate);
  run<E4M3>(ARGUMENTS, dropout.scale, dropout, [&](auto& pipeline, float factor, int exponent) {
    // Sums are negated. The sign of a rounded one then says that it is above zero, however small it is.
    const float to_bytes = -power_of_two(-exponent);
    ByColumn biases;
    biases.load(bias, dropout.scale * to_bytes);
    float largest = 0.f;
    u32 turn = 0;
    for_each_tile(rows, [&](int first_row) {
      TileShare product;
      pipeline.multiply(product, STEPS);
      Bits kept = pipeline.shared.outgoing.mask.take_kept(dropout, turn), passes = {};
      const auto exists = [&](int row) { return first_row + TileShare::row_in_tile(row) < rows; };
      UNROLL for (int i = 0; i < 4; ++i) kept.words[i] = exists(i / 2) ? kept.words[i] : 0;
      float in_row[2] = {};
      pipeline.shared.outgoing.write(turn++, [&](int row, int chunk) {
        float sums[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const int own = chunk + i % 2 * 8;
          sums[i] = fmaf(product.at(row, own, i / 2), factor * to_bytes, biases.values[own][i / 2]);
          in_row[row] = max_or_nan(in_row[row], -sums[i]);
        }
        const u32 bytes = E4M3::round(sums[0], sums[1], sums[2], sums[3]);
        const u32 through = bytes >> 7 & kept.word(row, chunk) >> chunk % 8 & 0x01010101;
        passes.word(row, chunk) += through << chunk % 8;
        return bytes & through * 0x7f;
      });
      UNROLL for (int row = 0; row < 2; ++row) largest = max_or_nan(largest, exists(row) ? in_row[row] : 0.f);
      passes.store(passed, first_row, rows);
    });
    return largest;
  });
}

KERNEL(BLOCK_THREADS, 1) IN_PAIRS
fp8_product_with_relu_gradient(PARAMETERS, float* partials, const uint2* passed, float keep_scale) {
  run<E5M2>(ARGUMENTS, keep_scale, Dropout(nullptr, 0, 0.f), [&](auto& pipeline, float factor, int exponent) {
    const float to_bytes = factor * power_of_two(-exponent);
    ByColumn sums;
    float largest[2] = {};
    u32 turn = 0;
    for_each_tile(rows, [&](int first_row) {
      Bits passes = Bits::load(passed, first_row, rows);
      TileShare product;
      pipeline.multiply(product, STEPS);
      pipeline.shared.outgoing.write(turn++, [&](int row, int chunk) {
        float values[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const int own = chunk + i % 2 * 8;
          values[i] = product.at(row, own, i / 2) * (passes.has(row, own, i / 2) ? to_bytes : 0.f);
          sums.values[own][i / 2] += values[i];
          largest[row] = max_or_nan(largest[row], fabsf(values[i]));
        }
        return E5M2::round(values[0], values[1], values[2], values[3]);
      });
    });
    if (partials) sums.store_sums(partials, power_of_two(exponent));
    return is_finite(factor) ? max_or_nan(largest[0], largest[1]) : not_a_number();
  });
}
