// Winograd's inner product, which trades a multiplication for two additions:
//
//   a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to a row and to a column, so they are found once and serve many sums. In 16-bit integers
// this is exact as long as a + b fits, so a tile gives the same bits with it and without. Of each octet of steps, the
// pairs (0, 1), (3, 4) and (6, 7) go this way and steps 2 and 5 are plain, which keeps both kinds of pipe busy.
#pragma once

#include "simd/tile.h"

namespace MIRADA_ISA {

constexpr int kLargestPairSum = 32767;

// An octet of steps. column(step, v) gives vector v of a step's columns. The sums then exceed the true ones by the
// row's term and the column's.
template <int Rows, int Vecs, class Left, class Column>
MIRADA_INLINE void add_octet(Tile<Rows, IntVec, Vecs>& tile, const Left* left, int64_t stride, const Column& column) {
  auto plus = [](IntVec a, IntVec b) MIRADA_INLINED { return IntVec(PairBitsVec(a) + PairBitsVec(b)); };
  // Zen 4 adds at half the rate if one side was broadcast as a float, so these are read as integers.
  auto word = [&](int row, int step) MIRADA_INLINED { return IntVec{} + read<int32_t>(left + row * stride + step); };
#pragma GCC unroll 3
  for (int step = 0; step < kOctet; step += 3) {
    const bool has_plain = step + 2 < kOctet;
    IntVec b0[Vecs], b1[Vecs], b2[Vecs];
#pragma GCC unroll 16
    for (int v = 0; v < Vecs; ++v) {
      b0[v] = column(step, v);
      b1[v] = column(step + 1, v);
      b2[v] = has_plain ? column(step + 2, v) : IntVec{};
    }
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const int other = (r + Rows / 2) % Rows;  // its plain step does not wait for this row's pair
      const IntVec a0 = word(r, step);
      const IntVec a1 = word(r, step + 1);
      const IntVec a2 = has_plain ? word(other, step + 2) : IntVec{};
#pragma GCC unroll 16
      for (int v = 0; v < Vecs; ++v) {
        if (has_plain) tile.sums[other][v] = multiply_add(a2, b2[v], tile.sums[other][v]);
        tile.sums[r][v] = multiply_add(plus(a0, b1[v]), plus(a1, b0[v]), tile.sums[r][v]);
      }
    }
  }
}

// A vector of columns' terms over an octet of lines that are `stride` words apart.
MIRADA_INLINE BitsVec column_terms(const int32_t* lines, int64_t stride) {
  IntVec terms{};
#pragma GCC unroll 3
  for (int step = 0; step < kOctet; step += 3)
    terms = multiply_add(load(lines + step * stride), load(lines + (step + 1) * stride), terms);
  return BitsVec(terms);
}

template <size_t... Lane>
MIRADA_INLINE IntVec partners(IntVec words, std::index_sequence<Lane...>) {
  constexpr IntVec kOpensPair{(Lane % kOctet % 3 == 0 ? -1 : 0)...};
  return IntVec{words[(Lane + 1) % kLanes]...} & kOpensPair;
}

// Adds to the lanes of `terms`, whose sum is a row's term, the share of a vector of its words.
MIRADA_INLINE IntVec add_row_terms(IntVec words, IntVec terms) {
  static_assert(!kWinograd || kLanes % kOctet == 0);
  return multiply_add(words, partners(words, std::make_index_sequence<kLanes>{}), terms);
}

// The largest magnitude among 16-bit integers.
class Peak {
 public:
  MIRADA_INLINE void add(IntVec words) {
    const PairBitsVec values = PairBitsVec(words), sizes = PairVec(words) < 0 ? -values : values;
    lanes_ = lanes_ > sizes ? lanes_ : sizes;
  }
  MIRADA_INLINE int32_t get() const {
    return max_of(max(to_float(IntVec(lanes_) & 0xffff), to_float(IntVec(BitsVec(lanes_) >> 16))));
  }

 private:
  PairBitsVec lanes_{};
};

}  // namespace MIRADA_ISA
