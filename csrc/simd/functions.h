// The exponential, the activation functions and other small formulas, on vectors.
#pragma once

#include "kernels.h"

namespace MIRADA_ISA {

constexpr float kLog2E = 1.44269504f;

// 2^x for x <= 127, within 2e-7. At -127 and below it is exactly 0, which is how masked scores drop out.
MIRADA_INLINE Vec exp2(Vec x) {
  return power_of_two(x, [](Vec part) MIRADA_INLINED {
    Vec sum = splat(1.32647e-3f);
    for (float term : {9.671513e-3f, 5.5507336e-2f, 0.24022242f, 0.69314698f, 1.f})
      sum = multiply_add(sum, part, splat(term));
    return sum;
  });
}

// 2^(x + Bits) for x <= 0, within 1e-4 and never above 2^Bits + 1: enough for what is then rounded to so many bits.
template <int Bits>
MIRADA_INLINE Vec rough_exp2(Vec x) {
  return power_of_two(x, [](Vec part) MIRADA_INLINED {
    constexpr float kTop = 1 << Bits;
    Vec sum = splat(5.500893e-2f * kTop);
    for (float term : {0.24221096f, 0.69328293f, 1.f}) sum = multiply_add(sum, part, splat(term * kTop));
    return sum;
  });
}

MIRADA_INLINE Vec times_sigmoid(Vec x, Vec argument) { return x / (1.f + exp2(min(argument * -kLog2E, splat(126.f)))); }

// x * Phi(x), with erfc from Abramowitz and Stegun, 7.1.26.
MIRADA_INLINE Vec gelu(Vec x) {
  const Vec t = 1.f / multiply_add(abs(x), splat(0.3275911f * 0.70710678f), splat(1.f));
  Vec sum = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) sum = multiply_add(sum, t, splat(term));
  const Vec tail = 0.5f * sum * t * exp2(x * x * (-0.5f * kLog2E));
  return max(Vec{}, x) - abs(x) * tail;
}

MIRADA_INLINE Vec activate(Activation kind, Vec x) {
  switch (kind) {
    case Activation::silu:
      return times_sigmoid(x, x);
    case Activation::gelu:
      return gelu(x);
    case Activation::gelu_tanh:
      return times_sigmoid(x, x * multiply_add(x * x, splat(0.044715f * 1.59576912f), splat(1.59576912f)));
    case Activation::quick_gelu:
      return times_sigmoid(x, x * 1.702f);
    case Activation::sigmoid:
      return times_sigmoid(splat(1.f), x);
    default:
      return x;
  }
}

// NaN stays NaN.
MIRADA_INLINE Vec clamp(Vec x, Range range) {
  const Vec low = splat(range.low), high = splat(range.high), raised = low > x ? low : x;
  return high < raised ? high : raised;
}

MIRADA_INLINE void store_combined(Combine combine, float* to, Vec v, int64_t count) {
  if (combine == Combine::add) v += load(to, count);
  if (combine == Combine::multiply) v *= load(to, count);
  store(to, v, count);
}

// The sum of so many rows of x, each times its row of `weights`, in the first `count` lanes.
MIRADA_INLINE Vec convolved(const float* x, int64_t x_stride, const float* weights, int64_t weight_stride, int64_t taps,
                            int64_t count) {
  Vec sum{};
  for (int64_t tap = 0; tap < taps; ++tap)
    sum = multiply_add(load(x + tap * x_stride, count), load(weights + tap * weight_stride, count), sum);
  return sum;
}

}  // namespace MIRADA_ISA
