#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "simd/functions.h"

namespace MIRADA_ISA {
namespace {

// The first of the largest values, which NaN is not. Only the block that holds it is searched twice.
int64_t place_of_largest(const float* x, int64_t count) {
  constexpr int64_t kBlock = 256;
  float top = -std::numeric_limits<float>::infinity();
  int64_t from = 0, whole = 0;
  for (; whole + kBlock <= count; whole += kBlock) {
    Vec tops = splat(top);
    for (int64_t i = 0; i < kBlock; i += kLanes) tops = max(load(x + whole + i), tops);
    if (const float own = max_of(tops); own > top) {
      top = own;
      from = whole;
    }
  }
  for (int64_t i = whole; i < count; ++i)
    if (x[i] > top) {
      top = x[i];
      from = i;
    }
  return (std::find(x + from, x + count, top) - x) % count;
}

double mass_from(const float* weights, int64_t count, float least) {
  double mass = 0;
  for (int64_t i = 0; i < count; ++i) mass += weights[i] >= least ? weights[i] : 0.f;
  return mass;
}

// The sum of the weights from `least` on, or their number. The order of the sums is the same with any vectors.
template <bool kCounts>
double amount_from(const float* weights, int64_t count, float least) {
  constexpr int kSums = 32;
  const auto amount = [least](float weight) { return weight >= least ? (kCounts ? 1.f : weight) : 0.f; };
  double sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
    float amounts[kSums];
    for (int j = 0; j < kSums; ++j) amounts[j] = amount(weights[i + j]);
    for (int j = 0; j < kSums; ++j) sums[j] += amounts[j];
  }
  for (; i < count; ++i) sums[i % kSums] += amount(weights[i]);
  return std::accumulate(sums, sums + kSums, 0.0);
}

// The largest weight from which on there is the amount that is `wanted`, or else `least`. Weights are not negative, so
// their bits are in the same order as they are, and bisection takes at most 30 passes. A sort takes far longer.
template <bool kCounts>
float weight_reaching(const float* weights, int64_t count, float least, double wanted) {
  const float one = 1;
  uint32_t low = read<uint32_t>(&least) & 0x7fffffff, high = read<uint32_t>(&one);  // min_p may be -0
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    if (amount_from<kCounts>(weights, count, read<float>(&middle)) >= wanted)
      low = middle;
    else
      high = middle - 1;
  }
  return read<float>(&low);
}

// The smallest weight that the filters keep. The largest weight is 1.
float cutoff(const float* weights, int64_t count, int64_t top_k, double top_p, float min_p, float* candidates) {
  constexpr int64_t kFew = 256;  // So few are found faster with a heap.
  float least = min_p;
  if (top_k > kFew)
    least = weight_reaching<true>(weights, count, least, double(top_k));
  else if (top_k > 0)
    least = std::max(
        least, std::partial_sort_copy(weights, weights + count, candidates, candidates + top_k, std::greater<>())[-1]);
  if (top_p < 1) {
    const double mass = amount_from<false>(weights, count, least);
    // All weights under this one together weigh less than what top_p leaves out, so they need no search.
    const float negligible = std::max(least, float((1 - top_p) * mass / count));
    float* end = std::copy_if(weights, weights + count, candidates, [&](float w) { return w >= negligible; });
    least = weight_reaching<false>(candidates, end - candidates, least, top_p * mass);
  }
  return least;
}

int64_t draw(const float* logits, int64_t count, const double* settings, float* buffer) {
  const double temperature = settings[0], top_k = settings[1], top_p = settings[2], min_p = settings[3],
               uniform = settings[4];
  const int64_t best = place_of_largest(logits, count);
  if (temperature <= 0) return best;
  const float top = logits[best];
  float* weights = buffer;
  for (int64_t i = 0; i < count; i += kLanes)
    store(weights + i, exp2((load(logits + i, count - i) - top) * float(kLog2E / temperature)), count - i);
  const float least = cutoff(weights, count, top_k < count ? int64_t(top_k) : 0, top_p, min_p, buffer + count);
  const double target = uniform * mass_from(weights, count, least);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i)
    if ((sum += weights[i] >= least ? weights[i] : 0.f) > target) return i;
  return best;
}

}  // namespace

void sample(Pool& pool, Rows<const float> logits, Rows<const double> settings, int64_t* tokens) {
  float* buffers = pool.work.take<float>(pool.threads() * 2 * logits.width);
  pool.run(logits.count, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t row = begin; row < end; ++row)
      tokens[row] = draw(logits[row], logits.width, settings[row], buffers + thread * 2 * logits.width);
  });
}

}  // namespace MIRADA_ISA
