// One matrix product, shared out among the threads.
#include <algorithm>

#include "product.h"

namespace MIRADA_ISA {

void linear(Pool& pool, Rows<const float> x, const Matrix& matrix, Activation activation, bool accumulate,
            Rows<float> out) {
  if (x.count == 0) return;
  const Product product{operand_of(pool, x, matrix), matrix, activation, accumulate, out};
  const int64_t rows = x.count, panels = matrix.panels(), own = Product::spare_words(matrix);
  const int64_t block = round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows);
  int32_t* spare = pool.spare.take<int32_t>(pool.threads() * own);
  if (const int streams = product.streams(); streams > 1) {
    const int64_t gap = panels / streams;
    return pool.run(gap + panels % streams, ceil_div(Product::panel_grain(matrix), streams),
                    [&](int64_t begin, int64_t end, int thread) {
                      for (int64_t task = begin; task < end; ++task)
                        task < gap ? product.run_streams(task, gap)
                                   : product.run(0, rows, task + (streams - 1) * gap, spare + thread * own);
                    });
  }
  pool.run(ceil_div(rows, block) * panels, Product::panel_grain(matrix), [&](int64_t begin, int64_t end, int thread) {
    for (int64_t task = begin; task < end && !pool.skipping; ++task) {
      const int64_t first = task / panels * block;
      product.run(first, std::min(block, rows - first), task % panels, spare + thread * own);
    }
  });
}

}  // namespace MIRADA_ISA
