// Matrix products: a block of rows times a panel of weights, with bias, activation, gate and residual.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace MIRADA_ISA {

constexpr int64_t kBlockRows = 96;  // rows that share one pass over a panel of weights
constexpr int kMostStreamedRows = 3;

// How many panels a tile of so few rows reads side by side.
constexpr int streams_for(int rows) { return std::min(kPanelVecs > 2 ? 2 : 4, std::max(1, kTileRows / rows)); }

// The left side of a product, in words. Integers live in the pool's `operands` until the next one is made.
struct Operand {
  Rows<const int32_t> rows;
  const float* scales;  // null for floats
};

Operand operand_of(Pool& pool, Rows<const float> x, const Matrix& matrix);

struct Product {
  Operand x;
  const Matrix& matrix;
  Activation activation;
  bool accumulate;
  Rows<float> out;

  // At most kBlockRows rows times one panel. `spare` has `spare_words` for this thread.
  void run(int64_t first, int64_t count, int64_t panel, int32_t* spare) const;

  // For a few rows: `streams` panels that are `gap` apart. The chip fetches ahead in each stream by itself, so
  // several reach a speed that one cannot.
  void run_streams(int64_t panel, int64_t gap) const;
  int streams() const {
    return x.rows.count <= kMostStreamedRows && matrix.format <= Format::int8 ? streams_for(x.rows.count) : 1;
  }

  static int64_t spare_words(const Matrix& matrix) {
    return is_widened(matrix.format) ? matrix.padded / 2 * kPanel : 0;
  }
  static int64_t panel_grain(const Matrix& matrix) { return 1 + 1024 / matrix.lines; }

 private:
  void project(int64_t first, int64_t count, int64_t index, int32_t* spare, float* sums) const;
  void expect(int64_t first, int64_t count, int64_t panel) const;
  void finish(int64_t first, int64_t count, int64_t panel, const float* sums, const float* gated) const;
};

}  // namespace MIRADA_ISA
