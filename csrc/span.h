// Attention of a few queries to one span of keys.
#pragma once

#include <limits>

#include "functions.h"
#include "pages.h"
#include "tile.h"

namespace MIRADA_ISA {

constexpr int64_t kScoreStride = kSpan + kPanel;
constexpr float kLowest = std::numeric_limits<float>::lowest();

// The keys of a span that a query sees, counted from the span's start.
struct Seen {
  int64_t first, end;
};

// A value's scale joins its score as a logarithm, so the weights that multiply the stored integers are the ones that
// use the whole range. The sum of the true weights takes that scale out again.
template <class Word>
class Span {
 public:
  // page_at(i) is the span's page i. Only pages that hold keys in `all` are asked for.
  template <class PageAt>
  Span(const Pages<Word>& layout, Seen all, const PageAt& page_at) : layout_(layout), all_(all) {
    const int64_t end = ceil_div(all.end, kPanel);
    for (int64_t i = all.first / kPanel; i < end; ++i) {
      pages_[i] = page_at(i);
      for (int line = 0; line < 3; ++line) __builtin_prefetch(layout.scales(pages_[i], line));
    }
    pages_[end] = pages_[end - 1];  // what the last page prefetches
  }

  // A row of `partial` gets the weighted values, then the largest score and the sum of the weights.
  // The first call finds the pages in memory, so it fetches the values and the next keys as it goes.
  template <int Height, class SeenBy>
  void attend(const Word* queries, const float* scales, const SeenBy& seen_by, float* partial, int64_t stride) {
    const Seen any{seen_by(0).first / kPanel * kPanel, seen_by(Height - 1).end};
    cold_ ? score<Height, true>(queries, scales, any) : score<Height, false>(queries, scales, any);
    if (std::exchange(cold_, false)) gather_inverses();
    for (int r = 0; r < Height; ++r)
      soften(scores_ + r * kScoreStride, seen_by(r), any, partial + r * stride + layout_.padded);
    weigh<Height>(any, partial, stride);
  }

 private:
  using Sum = decltype(load(std::declval<const Word*>()));
  static constexpr bool kInteger = Pages<Word>::kInteger;
  static constexpr int kPacked = Pages<Word>::kPacked, kPageSteps = kPanel / kPacked;

  // Slots outside `all_` may hold anything, and even times zero that could be NaN.
  void gather_inverses() {
    const int64_t first = all_.first / kPanel * kPanel;
    for (int64_t key = first; key < all_.end; key += kPanel)
      std::memcpy(inverses_ + key, layout_.scales(pages_[key / kPanel], 2), kPanel * sizeof(float));
    std::fill(inverses_ + all_.end, inverses_ + round_up(all_.end, kPanel), 0.f);
  }

  template <int Height, bool Cold>
  __attribute__((noinline)) void score(const Word* queries, const float* scales, Seen keys) {
    const int64_t depth = ceil_div(layout_.dim, kPacked), stride = layout_.padded, to_values = layout_.to_values;
    for (int64_t key = keys.first; key < keys.end; key += kPanel) {
      Tile<Height, Sum> tile;
      const Word *page = pages_[key / kPanel], *next = pages_[key / kPanel + 1];
#pragma GCC unroll 4
      for (int64_t d = 0; d < depth; ++d) {
        if constexpr (Cold) {
          __builtin_prefetch(page + to_values + d * kPanel);
          __builtin_prefetch(next + d * kPanel);
        }
        tile.add(queries + d, stride, page + d * kPanel);
      }
      const float *key_scales = layout_.scales(page, 0), *logarithms = layout_.scales(page, 1);
      tile.each([&](int row, int column, Sum sum) MIRADA_INLINED {
        store(scores_ + row * kScoreStride + key + column,
              multiply_add(to_float(sum) * load(key_scales + column), splat(scales[row]), load(logarithms + column)));
      });
    }
  }

  // Turns the scores of `own` into weights, in place, and the others of `any` into zeros.
  MIRADA_INLINE void soften(float* scores, Seen own, Seen any, float* top_and_sum) const {
    const int64_t end = round_up(any.end, kPanel);
    std::fill(scores + any.first, scores + own.first, -std::numeric_limits<float>::infinity());
    std::fill(scores + own.end, scores + end, -std::numeric_limits<float>::infinity());
    Vec tops[kPanelVecs], sums[kPanelVecs] = {};
    std::fill_n(tops, kPanelVecs, splat(kLowest));
    for (int64_t i = any.first; i < end; i += kPanel)
      for (int v = 0; v < kPanelVecs; ++v) tops[v] = max(load(scores + i + v * kLanes), tops[v]);
    for (int v = 1; v < kPanelVecs; ++v) tops[0] = max(tops[0], tops[v]);
    const float top = max_of(tops[0]);
#pragma GCC unroll 2
    for (int64_t i = any.first; i < end; i += kPanel) {
      Vec weights[kPanelVecs];
      for (int v = 0; v < kPanelVecs; ++v) {
        const Vec below = load(scores + i + v * kLanes) - top;
        weights[v] = kInteger ? rough_exp2<kWeightBits>(below) : exp2(below);
        sums[v] = multiply_add(weights[v], load(inverses_ + i + v * kLanes), sums[v]);
      }
      if constexpr (!kInteger)
        std::memcpy(scores + i, weights, sizeof weights);
      else if constexpr (kPanelVecs == 1)
        store(reinterpret_cast<int16_t*>(scores) + i, weights[0]);
      else
        for (int v = 0; v < kPanelVecs; v += 2)
          store(reinterpret_cast<int16_t*>(scores) + i + v * kLanes, weights[v], weights[v + 1]);
    }
    for (int v = 1; v < kPanelVecs; ++v) sums[0] += sums[v];
    top_and_sum[0] = top;
    top_and_sum[1] = sum_of(sums[0]);
  }

  // Reads no float past `keys.end`: the rest of the page may hold anything.
  template <int Height>
  __attribute__((noinline)) void weigh(Seen keys, float* partial, int64_t stride) const {
    const int64_t end = ceil_div(keys.end, kPacked);
    for (int64_t column = 0; column < layout_.padded; column += kPanel) {
      Tile<Height, Sum> tile;
      const int64_t offset = layout_.to_values + column * kPageSteps;
      int64_t step = keys.first / kPacked;
      for (; step + kPageSteps <= end; step += kPageSteps) {
        const Word* panel = pages_[size_t(step) / kPageSteps] + offset;
#pragma GCC unroll 8
        for (int i = 0; i < kPageSteps; ++i) tile.add(scores_ + step + i, kScoreStride, panel + i * kPanel);
      }
      for (; step < end; ++step)
        tile.add(scores_ + step, kScoreStride, pages_[step / kPageSteps] + offset + step % kPageSteps * kPanel);
      tile.save(partial + column, stride);
    }
  }

  alignas(64) float scores_[kTileRows * kScoreStride], inverses_[kSpan];
  const Word* pages_[kSpan / kPanel + 1];
  const Pages<Word>& layout_;
  const Seen all_;
  bool cold_ = true;
};

}  // namespace MIRADA_ISA
