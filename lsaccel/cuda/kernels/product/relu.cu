// rowwise/activation.cu's ReLU inside the products around it, so that neither product's result passes through memory:
//
//   y   = dropout(relu(x weight^T + bias))      x is [rows, 64 * STEPS], and weight [WIDTH, 64 * STEPS]
//   d_x = (d_z weight) * scale, where y > 0     d_z is like x, and weight [64 * STEPS, WIDTH]
//
// product/pipeline.cuh and product/relu.cuh have the thread mapping.
#include <product/relu.cuh>

KERNEL(BLOCK_THREADS, 1) IN_PAIRS
product_with_relu(TENSOR_MAP x, TENSOR_MAP weight, TENSOR_MAP y, uint2* passed, const T* bias, i64 rows,
                  const u64* seed, i64 site, float rate) {
  Pipeline<T, false, false, WithMask<OutgoingTile>> pipeline;
  TileMask& mask = pipeline.shared.outgoing.mask;
  const Dropout dropout(seed, site, rate);
  const auto load = [&](int first_row) { pipeline.load(x, weight, first_row, first_column(), STEPS); };
  pipeline.run([&] { for_each_tile(rows, load); }, [&] {
    ByColumn biases;
    TileShare product;
    biases.load(bias, dropout.scale);
    u32 turn = 0;
    for_each_tile(rows, [&](int first_row) {
      pipeline.multiply(product, STEPS);
      Bits kept = mask.take_kept(dropout, turn++), passes = {};
      // The tensor cores wait meanwhile, so this works on both neighbours at once.
      pipeline.shared.outgoing.store(y, first_row, first_column(), [&](int row, int chunk) {
        const auto sum = [&](int i) { return fmaf(product.at(row, chunk, i), dropout.scale, biases.values[chunk][i]); };
        const int place = chunk % Bits::CHUNKS_IN_WORD;
        const u32 both = pack_relu<T>(sum(0), sum(1)) & (kept.word(row, chunk) >> place & 0x10001) * 0xffff;
        passes.word(row, chunk) += positive_halves(both) << place;
        return both;
      });
      passes.store(passed, first_row, rows);
    });
  }, [&](int assistant) {
    u32 turn = 0;
    for_each_tile(rows, [&](int first_row) { mask.draw(dropout, turn++, first_row, assistant); });
  });
}

KERNEL(BLOCK_THREADS, 1) IN_PAIRS
product_with_relu_gradient(TENSOR_MAP d_z, TENSOR_MAP weight, TENSOR_MAP d_x, float* partials, const uint2* passed,
                           i64 rows, float scale) {
  Pipeline<T, false, true, OutgoingTile> pipeline;
  const auto load = [&](int first_row) { pipeline.load(d_z, weight, first_row, first_column(), STEPS); };
  pipeline.run([&] { for_each_tile(rows, load); }, [&] {
    ByColumn sums;
    TileShare product;
    for_each_tile(rows, [&](int first_row) {
      Bits passes = Bits::load(passed, first_row, rows);
      pipeline.multiply(product, STEPS);
      pipeline.shared.outgoing.store(d_x, first_row, first_column(), [&](int row, int chunk) {
        float both[2];
        UNROLL for (int i = 0; i < 2; ++i) {
          both[i] = product.at(row, chunk, i) * (passes.has(row, chunk, i) ? scale : 0.f);
          sums.values[chunk][i] += both[i];
        }
        return pack<T>(both[0], both[1]);
      });
    });
    sums.store_sums(partials, 1.f);
  });
}
