// A mixture of experts. Rows are grouped by expert, so each expert's weights are read once, and all the
// experts' panels are shared out among the threads as one job.
#include <algorithm>
#include <numeric>
#include <utility>

#include "functions.h"
#include "product.h"

namespace MIRADA_ISA {
namespace {

// Rows that are next to each other after grouping and have the same expert.
struct Group {
  int64_t expert, first, count;
};

void multiply_groups(Pool& pool, const std::vector<Group>& groups, Rows<const float> x, const Matrix* matrices,
                     Activation activation, Rows<float> out) {
  const Operand operand = operand_of(pool, x, *matrices);
  const int64_t panels = matrices->panels(), own = Product::spare_words(*matrices);
  int32_t* spare = pool.spare.take<int32_t>(pool.threads() * own);
  pool.run(groups.size() * panels, Product::panel_grain(*matrices), [&](int64_t begin, int64_t end, int thread) {
    for (int64_t task = begin; task < end; ++task) {
      const Group& group = groups[task / panels];
      const Product product{operand, matrices[group.expert], activation, false, out};
      product.run(group.first, group.count, task % panels, spare + thread * own);
    }
  });
}

}  // namespace

void route(Pool& pool, Rows<const float> logits, bool renormalise, Rows<int32_t> chosen, Rows<float> weights) {
  float* buffers = pool.work.take<float>(pool.threads() * logits.width);
  pool.run(logits.count, row_grain(logits.width * chosen.width), [&](int64_t begin, int64_t end, int thread) {
    float* left = buffers + thread * logits.width;
    for (int64_t row = begin; row < end; ++row) {
      const float top = *std::max_element(logits[row], logits[row] + logits.width);
      Vec sums{};
      for (int64_t i = 0; i < logits.width; i += kLanes) {
        store(left + i, exp2((load(logits[row] + i, logits.width - i) - top) * kLog2E), logits.width - i);
        sums += load(left + i, logits.width - i);
      }
      for (int64_t place = 0; place < chosen.width; ++place) {
        float* best = std::max_element(left, left + logits.width);
        chosen[row][place] = best - left;
        weights[row][place] = std::exchange(*best, -1.f);
      }
      const float total = renormalise ? std::accumulate(weights[row], weights[row] + chosen.width, 0.f) : sum_of(sums);
      for (int64_t place = 0; place < chosen.width; ++place) weights[row][place] /= total;
    }
  });
}

void experts(Pool& pool, Rows<const float> x, Experts experts, Activation activation, Rows<const int32_t> chosen,
             Rows<const float> weights, Rows<float> out) {
  // A counting sort gives each pair of a row and one of its experts a place among the grouped rows.
  std::vector<int64_t> next(experts.count + 1), places;
  for (int64_t row = 0; row < x.count; ++row)
    for (int64_t i = 0; i < chosen.width; ++i) {
      require(chosen[row][i] >= 0 && chosen[row][i] < experts.count, "experts: no such expert");
      ++next[chosen[row][i] + 1];
    }
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Group> groups;
  for (int64_t expert = 0; expert < experts.count; ++expert)
    for (int64_t first = next[expert]; first < next[expert + 1]; first += kBlockRows)
      groups.push_back({expert, first, std::min(kBlockRows, next[expert + 1] - first)});
  for (int64_t row = 0; row < x.count; ++row)
    for (int64_t i = 0; i < chosen.width; ++i) places.push_back(next[chosen[row][i]]++);

  const int64_t pairs = places.size(), width = x.width, inner = experts.up->outputs,
                grain = row_grain(width * chosen.width);
  const Rows<float> grouped{pool.work.take<float>(pairs * (width + inner)), pairs, width, width};
  const Rows<float> hidden{grouped.data + pairs * width, pairs, inner, inner};
  pool.run(x.count, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t pair = begin * chosen.width; pair < end * chosen.width; ++pair)
      std::copy_n(x[pair / chosen.width], width, grouped[places[pair]]);
  });
  multiply_groups(pool, groups, {grouped.data, pairs, width, width}, experts.up, activation, hidden);
  multiply_groups(pool, groups, {hidden.data, pairs, inner, inner}, experts.down, Activation::none, grouped);
  // Summed in the order of the row's own choices, so the result does not depend on the other rows.
  pool.run(x.count, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t d = 0; d < width; d += kLanes) {
        Vec sum{};
        for (int64_t i = 0; i < chosen.width; ++i)
          sum = multiply_add(load(grouped[places[row * chosen.width + i]] + d, width - d), splat(weights[row][i]), sum);
        store(out[row] + d, load(out[row] + d, width - d) + sum, width - d);
      }
  });
}

}  // namespace MIRADA_ISA
