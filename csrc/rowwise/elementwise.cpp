#include "simd/functions.h"

namespace MIRADA_ISA {

void put(Pool& pool, Rows<const float> x, Activation activation, Combine combine, Rows<float> to) {
  pool.run(to.count, row_grain(to.width), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t i = 0; i < to.width; i += kLanes) {
        const Vec v = x.width == 1 ? splat(x[row][0]) : load(x[row] + i, to.width - i);
        store_combined(combine, to[row] + i, activate(activation, v), to.width - i);
      }
  });
}

void scale_and_clamp(Pool& pool, Rows<float> x, float factor, Range range) {
  pool.run(x.count, row_grain(x.width), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t i = 0; i < x.width; i += kLanes)
        store(x[row] + i, clamp(load(x[row] + i, x.width - i) * factor, range), x.width - i);
  });
}

}  // namespace MIRADA_ISA
