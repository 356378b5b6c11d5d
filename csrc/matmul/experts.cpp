// A mixture of experts. Rows are grouped by expert, so each expert's weights are read once, and all the
// experts' panels are shared out among the threads as one job.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "simd/functions.h"
#include "matmul/product.h"

namespace MIRADA_ISA {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

// Rows that are next to each other after grouping and have the same expert.
struct Group {
  int64_t expert, first, count;
};

void multiply_groups(Pool& pool, const std::vector<Group>& groups, Rows<const float> x, const Matrix* matrices,
                     Activation activation, Rows<float> out) {
  std::vector<Columns> columns(x.count);
  for (const Group& group : groups) std::fill_n(&columns[group.first], group.count, matrices[group.expert].columns);
  const Operand operand = operand_of(pool, x, *matrices, {columns.data(), x.count, 1, 1});
  const int64_t panels = matrices->panels(), grain = Product::panel_grain(*matrices, x.count / groups.size());
  Workspace* workspaces = pool.spare.take<Workspace>(pool.threads());
  pool.run(groups.size() * panels, grain, [&](int64_t begin, int64_t end, int thread) {
    for_each_block(begin, end, panels, [&](int64_t index, int64_t from, int64_t to) {
      const Group& group = groups[index];
      const Product product{operand, matrices[group.expert], {activation}, out};
      product.run(group.first, group.count, from, to, workspaces[thread]);
    });
  });
}

void score(const float* logits, int64_t count, bool sigmoid, float* scores) {
  const float top = *std::max_element(logits, logits + count);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec x = load(logits + i, count - i);
    store(scores + i, sigmoid ? times_sigmoid(splat(1.f), x) : exp2((x - top) * kLog2E), count - i);
  }
  const float total = sigmoid ? 1.f : std::accumulate(scores, scores + count, 0.f);
  for (int64_t i = 0; i < count; ++i) scores[i] /= total;
}

}  // namespace

void route(Pool& pool, Rows<const float> logits, Router router, Rows<const float> wanted, Rows<int32_t> chosen,
           Rows<float> weights) {
  const int64_t count = logits.width;
  float* buffers = pool.work.take<float>(2 * pool.threads() * count);
  pool.run(logits.count, row_grain(count * chosen.width), [&](int64_t begin, int64_t end, int thread) {
    float *scores = buffers + 2 * thread * count, *left = scores + count;
    for (int64_t row = begin; row < end; ++row) {
      if (wanted.data && wanted[row][0] == 0) {
        std::fill_n(chosen[row], chosen.width, count);
        std::fill_n(weights[row], chosen.width, 0.f);
        continue;
      }
      score(logits[row], count, router.sigmoid, scores);
      for (int64_t i = 0; i < count; ++i) {
        const float rank = router.bias ? scores[i] + router.bias[i] : logits[row][i];
        left[i] = rank > kLowest ? rank : kLowest;  // nor is NaN
      }
      for (int64_t place = 0; place < chosen.width; ++place) {
        float* best = std::max_element(left, left + count);
        *best = -std::numeric_limits<float>::infinity();
        chosen[row][place] = best - left;
        weights[row][place] = scores[best - left];
      }
      const float total = router.renormalise ? std::accumulate(weights[row], weights[row] + chosen.width, 0.f) : 1.f;
      const float factor = router.gain / std::max(total, 1e-20f);
      for (int64_t place = 0; place < chosen.width; ++place) weights[row][place] *= factor;
    }
  });
}

void experts(Pool& pool, Rows<const float> x, Experts experts, Activation activation, Rows<const int32_t> chosen,
             Rows<const float> weights, Rows<float> out) {
  // A counting sort gives each pair of a row and one of its experts a place among the grouped rows.
  std::vector<int64_t> next(experts.count + 2), places;
  for (int64_t row = 0; row < x.count; ++row)
    for (int64_t i = 0; i < chosen.width; ++i) {
      require(chosen[row][i] >= 0 && chosen[row][i] <= experts.count, "experts: no such expert");
      ++next[chosen[row][i] + 1];
    }
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Group> groups;
  for (int64_t expert = 0; expert < experts.count; ++expert)
    for (int64_t first = next[expert]; first < next[expert + 1]; first += kBlockRows)
      groups.push_back({expert, first, std::min(kBlockRows, next[expert + 1] - first)});
  for (int64_t row = 0; row < x.count; ++row)
    for (int64_t i = 0; i < chosen.width; ++i) places.push_back(next[chosen[row][i]]++);

  const int64_t pairs = next[experts.count - 1], width = x.width, inner = experts.up->outputs,
                grain = row_grain(width * chosen.width);
  if (!pairs) return;  // those without an expert have the places after these
  const Rows<float> grouped{pool.work.take<float>(pairs * (width + inner)), pairs, width, width};
  const Rows<float> hidden{grouped.data + pairs * width, pairs, inner, inner};
  pool.run(x.count, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t pair = begin * chosen.width; pair < end * chosen.width; ++pair)
      if (places[pair] < pairs) std::copy_n(x[pair / chosen.width], width, grouped[places[pair]]);
  });
  multiply_groups(pool, groups, {grouped.data, pairs, width, width}, experts.up, activation, hidden);
  multiply_groups(pool, groups, {hidden.data, pairs, inner, inner}, experts.down, Activation::none, grouped);
  // Summed in the order of the row's own choices, so the result does not depend on the other rows.
  pool.run(x.count, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t d = 0; d < width; d += kLanes) {
        Vec sum{};
        for (int64_t i = 0; i < chosen.width; ++i)
          if (const int64_t place = places[row * chosen.width + i]; place < pairs)
            sum = multiply_add(load(grouped[place] + d, width - d), splat(weights[row][i]), sum);
        store(out[row] + d, load(out[row] + d, width - d) + sum, width - d);
      }
  });
}

}  // namespace MIRADA_ISA
