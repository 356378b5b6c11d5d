// One matrix product, shared out among the threads.
#include <algorithm>

#include "matmul/product.h"

namespace MIRADA_ISA {
namespace {

constexpr int64_t kLeastBlockRows = 96;  // fewer would not pay for another pass over the weights

// Where there are rows enough, each thread gets blocks of its own, so that its rows stay in its cache from kernel to
// kernel.
int64_t block_rows(const Matrix& matrix, int64_t rows, int threads) {
  const int64_t fewest = ceil_div(rows, kBlockRows);
  const int64_t blocks = std::max(fewest, std::min(round_up(fewest, threads), rows / kLeastBlockRows));
  return round_up(ceil_div(rows, blocks), Product::tile_rows(matrix, rows));
}

}  // namespace

void linear(Pool& pool, Rows<const float> x, Range range, const Matrix& matrix, Epilogue epilogue, Rows<float> out) {
  if (x.count == 0) return;
  const Product product{operand_of(pool, x, matrix, {&matrix.columns, x.count, 1, 0}, range), matrix, epilogue, out};
  const int64_t rows = x.count, panels = matrix.panels(), block = block_rows(matrix, rows, pool.threads());
  const int64_t grain = Product::panel_grain(matrix, std::min(block, rows));
  Workspace* workspaces = pool.spare.take<Workspace>(pool.threads());
  if (const int streams = product.streams(rows); streams > 1) {
    const int64_t gap = panels / streams;
    return pool.run(gap + panels % streams, ceil_div(grain, streams), [&](int64_t begin, int64_t end, int thread) {
      for (int64_t task = begin; task < std::min(end, gap); ++task) product.run_streams(0, rows, task, gap);
      const int64_t others = (streams - 1) * gap;
      if (end > gap) product.run(0, rows, others + std::max(begin, gap), others + end, workspaces[thread]);
    });
  }
  pool.run(ceil_div(rows, block) * panels, grain, [&](int64_t begin, int64_t end, int thread) {
    for_each_block(begin, end, panels, [&](int64_t index, int64_t from, int64_t to) {
      if (!pool.skipping)
        product.run(index * block, std::min(block, rows - index * block), from, to, workspaces[thread]);
    });
  });
}

}  // namespace MIRADA_ISA
