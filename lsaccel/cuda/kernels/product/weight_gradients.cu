// result = d_y^T x + earlier, for up to six weights at once. d_y is [rows, outputs], x is [rows, inputs], and the
// others are [outputs, inputs]. `earlier` may be null. Unused places come last.
//
// One such gradient has too few tiles to fill the card. Here a pair of blocks makes one square of 256 x 256 of one of
// them, so that no sum is split; see product/pipeline.cuh.
#include <product/pipeline.cuh>

struct Weight {
  const TensorMap *d_y, *x, *result;
  const T* earlier;
  int outputs, inputs;

  DEVICE int squares() const { return outputs / TILE_WIDTH * (inputs / TILE_WIDTH); }
};

#define PARAMETERS(i) \
  TENSOR_MAP d_y##i, TENSOR_MAP x##i, TENSOR_MAP result##i, const T *earlier##i, i64 outputs##i, i64 inputs##i
#define WEIGHT(i) Weight{&d_y##i, &x##i, &result##i, earlier##i, int(outputs##i), int(inputs##i)}

KERNEL(BLOCK_THREADS, 1) IN_PAIRS
weight_gradients(PARAMETERS(0), PARAMETERS(1), PARAMETERS(2), PARAMETERS(3), PARAMETERS(4), PARAMETERS(5), i64 rows) {
  Weight weight = WEIGHT(0);
  int square = blockIdx.x / 2;
  const auto or_else = [&](const Weight& next) {
    if (square >= weight.squares()) square -= weight.squares(), weight = next;
  };
  or_else(WEIGHT(1)), or_else(WEIGHT(2)), or_else(WEIGHT(3)), or_else(WEIGHT(4)), or_else(WEIGHT(5));
  const int across = weight.inputs / TILE_WIDTH, steps = (int(rows) + BOX - 1) / BOX;
  const int first_row = (square / across * 2 + blockIdx.x % 2) * TILE_HEIGHT, first_column = square % across * TILE_WIDTH;

  Pipeline<T, true, true, OutgoingTile> pipeline;
  pipeline.run([&] { pipeline.load(*weight.d_y, *weight.x, first_row, first_column, steps); }, [&] {
    TileShare product;
    pipeline.multiply(product, steps);
    if (weight.earlier) {
      UNROLL for (int i = 0; i < 2 * TILE_CHUNKS; ++i) {
        const int row = i % 2, chunk = i / 2;
        const T* pair = weight.earlier + i64(first_row + TileShare::row_in_tile(row)) * weight.inputs + first_column;
        const u32 word = *reinterpret_cast<const u32*>(pair + TileShare::column_in_tile(chunk));
        product.at(row, chunk, 0) += unpack<T>(word, 0), product.at(row, chunk, 1) += unpack<T>(word, 1);
      }
    }
    pipeline.shared.outgoing.store(*weight.result, first_row, first_column, [&](int row, int chunk) {
      return pack<T>(product.at(row, chunk, 0), product.at(row, chunk, 1));
    });
  });
}
