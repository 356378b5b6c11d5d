#include <algorithm>
#include <functional>
#include <limits>

#include "functions.h"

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

// The smallest weight that the filters keep. The largest weight is 1.
float cutoff(const float* weights, int64_t count, int64_t top_k, double top_p, float min_p, float* candidates) {
  float least = min_p;
  if (top_k > 0 && top_k < count)
    least = std::max(
        least, std::partial_sort_copy(weights, weights + count, candidates, candidates + top_k, std::greater<>())[-1]);
  if (top_p < 1) {
    const double mass = mass_from(weights, count, least);
    // All weights under this one together weigh less than what top_p leaves out, so they need no sorting.
    const float negligible = std::max(least, float((1 - top_p) * mass / count));
    float* end = std::copy_if(weights, weights + count, candidates, [&](float w) { return w >= negligible; });
    std::sort(candidates, end, std::greater<>());
    double sum = 0;
    for (const float* at = candidates; at < end && sum < top_p * mass; ++at) sum += least = *at;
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
