#include <cmath>

#include "kernels.h"

namespace MIRADA_ISA {

void rotary_table(Pool& pool, Rows<const float> positions, const float* frequencies, const int32_t* axes,
                  Rows<float> table) {
  const int64_t half = table.width / 2;
  for (int64_t i = 0; i < half; ++i) require(axes[i] >= 0 && axes[i] < positions.count, "rotary_table: no such axis");
  pool.run(table.count, row_grain(16 * half), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t i = 0; i < half; ++i) {
        const float angle = positions[axes[i]][row] * frequencies[i];  // rounded to float32, as the models were trained
        table[row][i] = std::cos(angle);
        table[row][half + i] = std::sin(angle);
      }
  });
}

void rotate(Pool& pool, Heads x, Rows<const float> table) {
  const int64_t half = table.width / 2;
  pool.run(x.rows, row_grain(x.heads * x.dim), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t head = 0; head < x.heads; ++head)
        for (int64_t i = 0; i < half; i += kLanes) {
          float* at = x.at(row, head) + i;
          const int64_t left = half - i;
          const Vec cos = load(table[row] + i, left), sin = load(table[row] + half + i, left);
          const Vec a = load(at, left), b = load(at + half, left);
          store(at, a * cos - b * sin, left);
          store(at + half, b * cos + a * sin, left);
        }
  });
}

}  // namespace MIRADA_ISA
