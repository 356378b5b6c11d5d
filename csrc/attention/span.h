// Attention of a few queries to one span of keys.
#pragma once

#include <limits>

#include "simd/functions.h"
#include "attention/pages.h"
#include "simd/winograd.h"

namespace MIRADA_ISA {

constexpr int64_t kScoreStride = kSpan + 3 * kPage;
constexpr float kLowest = std::numeric_limits<float>::lowest();

// The keys of a span that a query sees, counted from the span's start.
struct Seen {
  int64_t first, end;
};

// A tile's queries lie as [octets, kTileRows, kOctet] words. This is the place of the first query's word `step`.
constexpr int64_t query_place(int64_t step) {
  return size_t(step) / kOctet * kOctet * kTileRows + size_t(step) % kOctet;
}

// Beside a query's words.
struct QueryFacts {
  float scale;
  int32_t term;  // for Winograd's inner product
};

// A value's scale joins its score as a logarithm, so the weights that multiply the stored integers are the ones that
// use the whole range. The sum of the true weights takes that scale out again.
template <class Word>
class Span {
 public:
  // The words that `value_terms` needs room for.
  static int64_t term_words(const Pages<Word>& layout) { return kPaired ? (kSpanPages + 1) * layout.padded : 0; }

  // page_at(i) is the span's page i. Only pages that hold keys in `all` are asked for.
  template <class PageAt>
  Span(const Pages<Word>& layout, Seen all, const PageAt& page_at, int32_t* value_terms)
      : value_terms_(value_terms), layout_(layout), all_(all) {
    const int64_t end = ceil_div(all.end, kPage);
    for (int64_t i = all.first / kPage; i < end; ++i) {
      pages_[i] = page_at(i);
      for (int line = 0; line < 3; ++line) __builtin_prefetch(layout.scales(pages_[i], line));
    }
    std::fill_n(pages_ + end, 2 * kPanelPages, pages_[end - 1]);  // what the last tile reads and prefetches
  }

  // A row of `partial` gets the weighted values, then the largest score and the sum of the weights.
  // The first call finds the pages in memory, so it fetches the values and the next keys as it goes.
  template <int Height, class SeenBy>
  void attend(const Word* queries, const QueryFacts* facts, const SeenBy& seen_by, float* partial, int64_t stride) {
    if (calls_++ == 0) return attend<Height, Pass::cold>(queries, facts, seen_by, partial, stride);
    if constexpr (kPaired && Height == kTileRows) {  // only the last tile is lower
      if (calls_ == 2) find_terms();
      return attend<Height, Pass::paired>(queries, facts, seen_by, partial, stride);
    }
    attend<Height, Pass::plain>(queries, facts, seen_by, partial, stride);
  }

 private:
  enum class Pass { cold, plain, paired };

  using Sum = decltype(load(std::declval<const Word*>()));
  static constexpr bool kInteger = Pages<Word>::kInteger, kPaired = kInteger && kWinograd;
  static constexpr int kPacked = Pages<Word>::kPacked, kPageSteps = kPage / kPacked;
  static constexpr int kSpanPages = kSpan / kPage, kPanelPages = kPanel / kPage;
  static constexpr int kSoftRows = kPageVecs == 1 ? 4 : 1;
  static constexpr int kTogether = std::max(2, kPageVecs);  // two vectors of weights become one of integers

  template <int Height, Pass P, class SeenBy>
  MIRADA_INLINE void attend(const Word* queries, const QueryFacts* facts, const SeenBy& seen_by, float* partial,
                            int64_t stride) {
    const Seen any{seen_by(0).first / kPage * kPage, seen_by(Height - 1).end};
    score<Height, P>(queries, facts, any);
    if constexpr (P == Pass::cold) gather_inverses();
    for (int r = 0; r < Height; ++r) hide_unseen(r, seen_by(r), any);
    constexpr int kRows = Height % kSoftRows ? 1 : kSoftRows;
    for (int r = 0; r < Height; r += kRows)
      soften<kRows, P == Pass::paired>(r, any, partial + r * stride + layout_.padded, stride);
    int64_t column = 0;
    for (; column + kPanel <= layout_.padded; column += kPanel)
      weigh<Height, kPanelVecs, P == Pass::paired>(any, column, partial, stride);
    for (; column < layout_.padded; column += kPage)
      weigh<Height, kPageVecs, P == Pass::paired>(any, column, partial, stride);
  }

  // Slots past the end of `all_` may hold anything, and even times zero that could be NaN.
  void gather_inverses() {
    const int64_t first = all_.first / kPage * kPage;
    for (int64_t key = first; key < all_.end; key += kPage)
      std::memcpy(inverses_ + key, layout_.scales(pages_[key / kPage], 2), kPage * sizeof(float));
    std::fill(inverses_ + all_.end, inverses_ + round_up(all_.end, kPage) + kPage, 0.f);
  }

  // The columns' terms for Winograd's inner product: of each key, and of the values before each page.
  void find_terms() {
    const int64_t first = all_.first / kPage, padded = layout_.padded;
    std::fill_n(value_terms_ + first * padded, padded, 0);
    for (int64_t i = first; i * kPage < all_.end; ++i) {
      BitsVec keys{};
      for (int64_t step = 0; step < padded / 2; step += kOctet) keys += column_terms(pages_[i] + step * kPage, kPage);
      write(key_terms_ + i * kPage, keys);
      for (int64_t column = 0; column < padded; column += kPage) {
        int32_t* before = value_terms_ + i * padded + column;
        const BitsVec own = column_terms(pages_[i] + layout_.to_values + column * kPageSteps, kPage);
        write(before + padded, read<BitsVec>(before) + own);
      }
    }
  }

  template <int Height, Pass P>
  __attribute__((noinline)) void score(const Word* queries, const QueryFacts* facts, Seen keys) {
    const int64_t depth = P == Pass::paired ? layout_.padded / 2 : ceil_div(layout_.dim, kPacked);
    const int64_t to_values = layout_.to_values;
    for (int64_t key = keys.first; key < keys.end; key += kPanel) {
      Tile<Height, Sum> tile;
      const Word* const* pages = pages_ + key / kPage;
      auto line = [&](int64_t d, int v)
                      MIRADA_INLINED { return load(pages[v / kPageVecs] + d * kPage + v % kPageVecs * kLanes); };
      if constexpr (P == Pass::paired) {
        tile.each([&](int row, int column, IntVec& sum) MIRADA_INLINED {
          sum = IntVec(-read<BitsVec>(key_terms_ + key + column) - broadcast<BitsVec>(&facts[row].term));
        });
        for (int64_t d = 0; d < depth; d += kOctet)
          add_octet(tile, queries + d * kTileRows, kOctet, [&](int j, int v) MIRADA_INLINED { return line(d + j, v); });
      } else {
#pragma GCC unroll 4
        for (int64_t d = 0; d < depth; ++d) {
          if constexpr (P == Pass::cold)
            for (int i = 0; i < kPanelPages; ++i) {
              __builtin_prefetch(pages[i] + to_values + d * kPage);
              __builtin_prefetch(pages[kPanelPages + i] + d * kPage);
            }
          tile.add(queries + query_place(d), kOctet, [&](int v) MIRADA_INLINED { return line(d, v); });
        }
      }
      Vec key_scales[kPanelVecs], logarithms[kPanelVecs];
      for (int v = 0; v < kPanelVecs; ++v) {
        key_scales[v] = load(layout_.scales(pages[v / kPageVecs], 0) + v % kPageVecs * kLanes);
        logarithms[v] = load(layout_.scales(pages[v / kPageVecs], 1) + v % kPageVecs * kLanes);
      }
      tile.each([&](int row, int column, Sum sum) MIRADA_INLINED {
        const int v = column / kLanes;
        store(scores_ + row * kScoreStride + key + column,
              multiply_add(to_float(sum) * key_scales[v], splat(facts[row].scale), logarithms[v]));
      });
    }
  }

  // Makes a row's scores outside `own` the lowest.
  MIRADA_INLINE void hide_unseen(int row, Seen own, Seen any) {
    float* scores = scores_ + row * kScoreStride;
    const int64_t end = any.first + round_up(any.end - any.first, kTogether * kLanes);
    std::fill(scores + any.first, scores + own.first, -std::numeric_limits<float>::infinity());
    for (int64_t i = own.end; i < end; i += kLanes) store(scores + i, splat(-std::numeric_limits<float>::infinity()));
  }

  // Turns some rows' scores into weights, in place. Each step waits for the one before, so the rows take turns.
  template <int Rows, bool Paired>
  __attribute__((noinline)) void soften(int first_row, Seen any, float* top_and_sum, int64_t stride) {
    float* scores = scores_ + first_row * kScoreStride;
    Tile<Rows, Vec, kTogether> tops;
    tops.each([](int, int, Vec& top) MIRADA_INLINED { top = splat(kLowest); });
    for (int64_t i = any.first; i < any.end; i += kTogether * kLanes)
      tops.each([&](int r, int at, Vec& top)
                    MIRADA_INLINED { top = max(load(scores + r * kScoreStride + i + at), top); });
    float top[Rows];
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      for (int v = 1; v < kTogether; ++v) tops.sums[r][0] = max(tops.sums[r][0], tops.sums[r][v]);
      top[r] = max_of(tops.sums[r][0]);
    }
    Vec sums[Rows][kPageVecs] = {};
    IntVec terms[Rows] = {};
    for (int64_t i = any.first; i < any.end; i += kTogether * kLanes) {
      Tile<Rows, Vec, kTogether> weights;
      weights.each([&](int r, int at, Vec& weight) MIRADA_INLINED {
        const Vec below = load(scores + r * kScoreStride + i + at) - top[r];
        weight = kInteger ? rough_exp2<kWeightBits>(below) : exp2(below);
        Vec& sum = sums[r][at / kLanes % kPageVecs];
        sum = multiply_add(weight, load(inverses_ + i + at), sum);
      });
      weights.each([&](int r, int at, Vec weight) MIRADA_INLINED {
        if constexpr (!kInteger) return store(scores + r * kScoreStride + i + at, weight);
        if (at % (2 * kLanes)) return;
        const IntVec words = IntVec(narrow(round_to_int(weight), round_to_int(weights.sums[r][at / kLanes | 1])));
        write(scores + r * kScoreStride + size_t(i + at) / 2, words);
        if constexpr (Paired) terms[r] = add_row_terms(words, terms[r]);
      });
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      for (int v = 1; v < kPageVecs; ++v) sums[r][0] += sums[r][v];
      top_and_sum[r * stride] = top[r];
      top_and_sum[r * stride + 1] = sum_of(sums[r][0]);
      if constexpr (Paired) weight_terms_[first_row + r] = sum_of(BitsVec(terms[r]));
    }
  }

  // Reads no float past `keys.end`: the rest of the page may hold anything. Any integer there is small enough.
  template <int Height, int Vecs, bool Paired>
  __attribute__((noinline)) void weigh(Seen keys, int64_t first_column, float* partial, int64_t stride) const {
    Tile<Height, Sum, Vecs> tile;
    const int64_t end = ceil_div(keys.end, kPacked), offset = layout_.to_values + first_column * kPageSteps;
    auto line = [&](const Word* page, int64_t step, int v) MIRADA_INLINED {
      return load(page + offset + (v / kPageVecs * kPageSteps + step) * kPage + v % kPageVecs * kLanes);
    };
    int64_t step = keys.first / kPacked;
    if constexpr (Paired) {
      const int32_t* before = value_terms_ + keys.first / kPage * layout_.padded + first_column;
      const int32_t* after = value_terms_ + ceil_div(keys.end, kPage) * layout_.padded + first_column;
      tile.each([&](int row, int column, IntVec& sum) MIRADA_INLINED {
        const BitsVec terms = read<BitsVec>(after + column) - read<BitsVec>(before + column);
        sum = IntVec(-terms - broadcast<BitsVec>(weight_terms_ + row));
      });
      for (; step < end; step += kOctet) {
        const Word* page = pages_[size_t(step) / kOctet];
        add_octet(tile, scores_ + step, kScoreStride, [&](int j, int v) MIRADA_INLINED { return line(page, j, v); });
      }
    } else {
      for (; step + kPageSteps <= end; step += kPageSteps) {
        const Word* page = pages_[size_t(step) / kPageSteps];
#pragma GCC unroll 8
        for (int j = 0; j < kPageSteps; ++j)
          tile.add(scores_ + step + j, kScoreStride, [&](int v) MIRADA_INLINED { return line(page, j, v); });
      }
      for (; step < end; ++step)
        tile.add(scores_ + step, kScoreStride,
                 [&](int v) MIRADA_INLINED { return line(pages_[step / kPageSteps], step % kPageSteps, v); });
    }
    tile.each([&](int row, int column, Sum sum)
                  MIRADA_INLINED { store(partial + row * stride + first_column + column, to_float(sum)); });
  }

  alignas(64) float scores_[kTileRows * kScoreStride], inverses_[kSpan + kPage];
  alignas(64) int32_t key_terms_[kSpan + kPanel], weight_terms_[kTileRows];
  int32_t* value_terms_;  // [pages + 1, padded]
  const Word* pages_[kSpanPages + 2 * kPanelPages];
  const Pages<Word>& layout_;
  const Seen all_;
  int calls_ = 0;
};

}  // namespace MIRADA_ISA
