// Rounding weights to codes. They have been rotated, so a group is centred on zero and needs no offset.
#include "matmul/codes.h"
#include "simd/quantise.h"

namespace MIRADA_ISA {
namespace {

constexpr int kTrials = 16;
constexpr float kRounder = 0x1.8p23f;  // a sum with it has no bits left for a fraction

// The codes nearest to x * factor, counted from the middle one.
MIRADA_INLINE Vec nearest(Vec x, Vec factor, float middle) {
  const Vec rounded = multiply_add(x, factor, splat(kRounder));
  return min(max(rounded, splat(kRounder - middle)), splat(kRounder + middle - 1)) - kRounder;
}

// Each lane tries another place for the group's largest weight, near the lowest code, which is the furthest from zero.
// It then fits a scale to the codes that this gives. The best lane wins.
float best_scale(const float* x, int64_t count, float middle, const float* places) {
  Vec highs{}, lows{};
  for (int64_t i = 0; i < count; i += kLanes) highs = max(highs, load(x + i)), lows = max(lows, -load(x + i));
  const float high = max_of(highs), low = max_of(lows), peak = high > low ? high : -low;
  if (std::abs(peak) < 1e-30f) return 0;
  float best_fit = 0, best = 0;
  for (int first = 0; first < kTrials; first += kLanes) {
    const Vec factors = load(places + first) * (1 / peak);
    Vec products[4] = {}, squares[4] = {};  // several sums, so that none waits for itself
    for (int64_t i = 0; i < count; i += 4)
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Vec value = splat(x[i + j]), code = nearest(value, factors, middle);
        products[j] = multiply_add(value, code, products[j]);
        squares[j] = multiply_add(code, code, squares[j]);
      }
    auto total = [](const Vec* sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
    const Vec product = total(products) * (1 / peak), scales = product / total(squares), fits = product * scales;
    if (const float fit = max_of(fits); fit > best_fit) {
      best_fit = fit;
      best = -max_of(Vec(IntVec(-scales) & (fits == fit))) * peak;
    }
  }
  return best;
}

}  // namespace

void fit_codes(const float* weights, const Packing& packing, const CodedRow& row, float* units) {
  const int64_t size = packing.grouping.size;
  const float middle = 1 << (code_bits(packing.format) - 1);
  // With few codes it pays to clip the largest weight. With more, the search only looks for lucky rounding.
  float places[kTrials];
  for (int i = 0; i < kTrials; ++i) places[i] = 0.05f * std::sqrt(middle) * i - middle - 1;
  for (int64_t first = 0; first < packing.padded; first += kCodeSpan, ++units) {
    const int64_t groups = std::min(kCodeSpan, packing.padded - first) / size;
    float* scales = row.scales + first / size;
    for (int64_t g = 0; g < groups; ++g) scales[g] = best_scale(weights + first + g * size, size, middle, places);
    *units = peak_of(scales, groups) / 127;
    for (int64_t g = 0; g < groups; ++g) {
      scales[g] = *units > 0 ? std::rint(scales[g] / *units) * *units : 0;
      const Vec factor = splat(scales[g] ? 1 / scales[g] : 0);
      auto codes = [&](int64_t i) { return round_to_int(nearest(load(weights + i), factor, middle) + middle); };
      for (int64_t i = first + g * size; i < first + (g + 1) * size; i += 2 * kLanes)
        write(row.codes + i, __builtin_convertvector(narrow(codes(i), codes(i + kLanes)), ByteVec));
    }
  }
}

}  // namespace MIRADA_ISA
