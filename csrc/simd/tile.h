// The register tile behind every product: weights, scores and attended values.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd/simd.h"

namespace MIRADA_ISA {

constexpr int kOctet = 8;  // steps of depth that the loops take together

// Sums for Rows x Vecs vectors of outputs. Each is one chain of multiply-adds in order of depth, whatever the tile's
// shape, so a row's result does not depend on the rows beside it.
template <int Rows, class Sum, int Vecs = kPanelVecs>
struct Tile {
  Sum sums[Rows][Vecs] = {};

  // One step of depth: `left` has a word for each row, `stride` apart, and column(v) gives vector v of the columns.
  template <class Left, class Column>
  MIRADA_INLINE void add(const Left* left, int64_t stride, const Column& column) {
    constexpr int kTogether = std::min(Vecs, kPanelVecs);
#pragma GCC unroll 16
    for (int first = 0; first < Vecs; first += kTogether) {
      Sum columns[kTogether];
#pragma GCC unroll 16
      for (int v = 0; v < kTogether; ++v) columns[v] = column(first + v);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) multiply_add_line(broadcast<Sum>(left + r * stride), columns, sums[r] + first);
    }
  }

  // Calls use(row, first column, sums) for each vector.
  template <class Use>
  MIRADA_INLINE void each(const Use& use) {
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 16
      for (int v = 0; v < Vecs; ++v) use(r, v * kLanes, sums[r][v]);
  }

  // From and to rows that are `stride` words apart.
  MIRADA_INLINE void load(const int32_t* from, int stride = Vecs * kLanes) {
    each([&](int row, int column, Sum& sum) MIRADA_INLINED { sum = read<Sum>(from + row * stride + column); });
  }
  MIRADA_INLINE void save(int32_t* to, int stride = Vecs * kLanes) {
    each([&](int row, int column, Sum sum) MIRADA_INLINED { write(to + row * stride + column, sum); });
  }
};

// Calls body with the height, 1 to kTileRows, as a compile-time constant.
template <int Rows = kTileRows, class Body>
MIRADA_INLINE void with_height(int64_t height, Body&& body) {
  if constexpr (Rows > 1)
    if (height < Rows) return with_height<Rows - 1>(height, body);
  body(std::integral_constant<int, Rows>{});
}

}  // namespace MIRADA_ISA
