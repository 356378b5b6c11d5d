#include <cmath>

#include "kernels.h"

namespace MIRADA_ISA {
namespace {

void normalise(const float* x, int64_t count, const float* weight, const float* bias, float eps, float* out) {
  float mean = 0;
  if (bias) {
    Vec sums{};
    for (int64_t i = 0; i < count; i += kLanes) sums += load(x + i, count - i);
    mean = sum_of(sums) / count;
  }
  Vec squares{};
  int64_t whole = 0;
  for (; whole + kLanes <= count; whole += kLanes) {
    const Vec v = load(x + whole) - mean;
    squares = multiply_add(v, v, squares);
  }
  float total = sum_of(squares);
  for (int64_t i = whole; i < count; ++i) total += (x[i] - mean) * (x[i] - mean);
  const float scale = 1.f / std::sqrt(total / count + eps);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = (load(x + i, count - i) - mean) * scale * load(weight + i, count - i);
    store(out + i, bias ? v + load(bias + i, count - i) : v, count - i);
  }
}

}  // namespace

void norm(Pool& pool, Heads x, const float* weight, const float* bias, float eps, Heads out) {
  pool.run(x.rows, row_grain(x.heads * x.dim), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t head = 0; head < x.heads; ++head)
        normalise(x.at(row, head), x.dim, weight, bias, eps, out.at(row, head));
  });
}

}  // namespace MIRADA_ISA
