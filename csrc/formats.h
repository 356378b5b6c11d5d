// The layouts of a panel of weights. A line is one word for each of the panel's 16 outputs.
//
//   float32  a line for each input.
//   int16    a line for two inputs.
//   int8     a line for four inputs, in the order 0, 2, 1, 3, so that two shifts give two int16 lines.
//   int4     for each group, a line of 16-bit steps and floors, then a line for eight inputs: nibble j of each
//            half is an input of the pair j. A code times the step, plus the floor, is an int16 weight.
//   bytes    for each 32 inputs, a line that cancels the activations' offset, then a line for four inputs.
//
// The first three integer formats read as int16 lines, so they share a tile and give the same sums in any tile.
#pragma once

#include "kernels.h"
#include "tile.h"

namespace MIRADA_ISA {

// Reads a panel, or several that are `gap` words apart as if they were one wide one. Calls use(depth, column) for each
// int16 or float line, where column(v) gives the line's vector v, and fetch() for each stored line.
template <Format F, int Vecs, class Use, class Fetch>
MIRADA_INLINE void read_panels(const Matrix& matrix, const int32_t* line, int64_t gap, int64_t depth, const Use& use,
                               Fetch fetch) {
  auto stored = [&](int v) MIRADA_INLINED { return load(line + v / kPanelVecs * gap + v % kPanelVecs * kLanes); };
  if constexpr (F == Format::float32 || F == Format::int16) {
    using Column = std::conditional_t<F == Format::float32, Vec, IntVec>;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k, line += kPanel) {
      fetch();
      use(k, [&](int v) MIRADA_INLINED { return Column(stored(v)); });
    }
  } else if constexpr (F == Format::int8) {
    for (int64_t k = 0; k < depth; k += 2, line += kPanel) {
      fetch();
      use(k, [&](int v) MIRADA_INLINED { return low_bytes(stored(v)); });
      use(k + 1, [&](int v) MIRADA_INLINED { return high_bytes(stored(v)); });
    }
  } else {
    for (int64_t k = 0, group = matrix.group / 2; k < depth;) {
      PairBitsVec steps[Vecs], floors[Vecs];
      fetch();
      for (int v = 0; v < Vecs; ++v) {
        const BitsVec both = BitsVec(stored(v));
        steps[v] = PairBitsVec((both & 0xffff) | both << 16), floors[v] = PairBitsVec(both >> 16 | (both >> 16) << 16);
      }
      line += kPanel;
      for (const int64_t end = k + group; k < end; k += 4, line += kPanel) {
        fetch();
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j)
          use(k + j, [&](int v) MIRADA_INLINED {
            return IntVec((PairBitsVec(stored(v)) >> 4 * j & 15) * steps[v] + floors[v]);
          });
      }
    }
  }
}

// Writes an int8 or int4 panel as an int16 one.
template <Format F>
__attribute__((noinline)) void widen_panel(const Matrix& matrix, const int32_t* panel, int32_t* out) {
  auto save = [&](int64_t k, const auto& column) MIRADA_INLINED {
    for (int v = 0; v < kPanelVecs; ++v) write(out + k * kPanel + v * kLanes, column(v));
  };
  read_panels<F, kPanelVecs>(matrix, panel, 0, matrix.padded / 2, save, [] {});
}

// Calls body with the format as a compile-time constant.
template <Format F = Format::bytes, class Body>
MIRADA_INLINE void with_format(Format format, const Body& body) {
  if constexpr (F != Format::float32)
    if (format != F) return with_format<static_cast<Format>(static_cast<int>(F) - 1)>(format, body);
  body(std::integral_constant<Format, F>{});
}

}  // namespace MIRADA_ISA
