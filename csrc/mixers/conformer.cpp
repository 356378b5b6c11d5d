// A Conformer's two ways of looking at the rows just before.
#include <algorithm>
#include <cmath>

#include "simd/functions.h"

namespace MIRADA_ISA {

void causal_convolution(Pool& pool, Rows<const float> x, Rows<const float> taps, Rows<float> out) {
  pool.run(x.count, row_grain(x.width), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t count = std::min(taps.count, row + 1);
      const float *oldest = x[row + 1 - count], *weights = taps[taps.count - count];
      for (int64_t i = 0; i < x.width; i += kLanes)
        store(out[row] + i, convolved(oldest + i, x.stride, weights + i, taps.stride, count, x.width - i), x.width - i);
    }
  });
}

void local_attention(Pool& pool, Heads queries, Heads keys, Heads values, Heads relative, float cap, Heads out) {
  const int64_t dim = queries.dim, room = round_up(relative.rows, 16);
  float* memory = pool.work.take<float>(pool.threads() * room);
  pool.run(queries.rows, row_grain(queries.heads * dim), [&](int64_t begin, int64_t end, int thread) {
    float* weights = memory + thread * room;
    for (int64_t row = begin; row < end; ++row)
      for (int64_t head = 0; head < queries.heads; ++head) {
        const int64_t seen = std::min(relative.rows, row + 1);
        for (int64_t age = 0; age < seen; ++age) {
          Vec sum{};
          for (int64_t i = 0; i < dim; i += kLanes) {
            const Vec key = load(keys.at(row - age, head) + i, dim - i) + load(relative.at(age, head) + i, dim - i);
            sum = multiply_add(load(queries.at(row, head) + i, dim - i), key, sum);
          }
          weights[age] = cap * std::tanh(sum_of(sum) / cap);
        }
        const float peak = *std::max_element(weights, weights + seen);
        float total = 0;
        for (int64_t age = 0; age < seen; ++age) total += weights[age] = std::exp(weights[age] - peak);
        for (int64_t i = 0; i < dim; i += kLanes) {
          Vec sum{};
          for (int64_t age = 0; age < seen; ++age)
            sum = multiply_add(splat(weights[age]), load(values.at(row - age, head) + i, dim - i), sum);
          store(out.at(row, head) + i, sum / total, dim - i);
        }
      }
  });
}

}  // namespace MIRADA_ISA
