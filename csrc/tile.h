// The register tile behind every product: weights, scores and attended values.
#pragma once

#include <type_traits>

#include "simd.h"

namespace MIRADA_ISA {

// Sums for Rows x 16 outputs, or for several such panels side by side. Each is one chain of multiply-adds in order of
// depth, whatever the tile's shape, so a row's result does not depend on the rows beside it.
template <int Rows, class Sum, int Vecs = kPanelVecs>
struct Tile {
  Sum sums[Rows][Vecs] = {};

  // One step of depth: `left` has a value for each row, `stride` apart; `right` has the columns.
  template <class Left, class Right>
  MIRADA_INLINE void add(const Left* left, int64_t stride, const Right* right) {
    add_columns(left, stride, [&](int v) MIRADA_INLINED { return load(right + v * kLanes); });
  }

  template <class Left, class Column>
  MIRADA_INLINE void add_columns(const Left* left, int64_t stride, const Column& column) {
#pragma GCC unroll 16
    for (int first = 0; first < Vecs; first += kPanelVecs) {
      Sum columns[kPanelVecs];
#pragma GCC unroll 16
      for (int v = 0; v < kPanelVecs; ++v) columns[v] = column(first + v);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r)  // a float broadcast needs no vector unit
        multiply_add_line(Sum(splat(read<float>(left + r * stride))), columns, sums[r] + first);
    }
  }

  // Calls use(row, first column, sums) for each vector.
  template <class Use>
  MIRADA_INLINE void each(const Use& use) const {
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 16
      for (int v = 0; v < Vecs; ++v) use(r, v * kLanes, sums[r][v]);
  }

  MIRADA_INLINE void save(float* to, int64_t stride) const {
    each([&](int row, int column, Sum sum) MIRADA_INLINED { store(to + row * stride + column, to_float(sum)); });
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
