// The layouts of a panel of weights. A line is one word for each of the panel's 16 outputs.
//
//   float32  a line for each input.
//   int16    a line for two inputs.
//   int12    three lines for eight inputs. The top 12 bits of their halves are three int16 lines, and `fourth` makes
//            another of their low bits.
//   int8     a line for four inputs, in the order 0, 2, 1, 3, so that two shifts give two int16 lines.
//   int4     for each group, a line of 16-bit steps and floors, then a line for eight inputs: nibble j of each
//            half is an input of the pair j. A code times the step, plus the floor, is an int16 weight.
//   bytes    for each 32 inputs, a line that cancels the activations' offset, then a line for four inputs.
//
// All integer formats but the last read as int16 lines, so they share a tile and give the same sums in any tile.
#pragma once

#include "kernels.h"
#include "tile.h"

namespace MIRADA_ISA {

// The words' other bits stay mixed in, which saves masking them; the packer chooses the low bits to allow for that.
template <class Halves>
MIRADA_INLINE Halves fourth(Halves a, Halves b, Halves c) {
  return a << 12 ^ b << 8 ^ c << 4;
}

// Reads a panel, or several that are `gap` words apart as if they were one wide one. Calls use(depth, column) for each
// int16 or float line, where column(v) gives the line's vector v, and fetch() for each stored line.
template <Format F, int Vecs, class Use, class Fetch>
MIRADA_INLINE void read_panels(const Matrix& matrix, const int32_t* line, int64_t gap, int64_t depth, const Use& use,
                               Fetch fetch) {
  auto stored = [&](int v, int ahead = 0) MIRADA_INLINED {
    return load(line + v / kPanelVecs * gap + v % kPanelVecs * kLanes + ahead * kPanel);
  };
  if constexpr (F == Format::float32 || F == Format::int16) {
    using Column = std::conditional_t<F == Format::float32, Vec, IntVec>;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k, line += kPanel) {
      fetch();
      use(k, [&](int v) MIRADA_INLINED { return Column(stored(v)); });
    }
  } else if constexpr (F == Format::int12) {
    auto halves = [&](int j, int v) MIRADA_INLINED { return PairBitsVec(stored(v, j)); };
    for (int64_t k = 0; k < depth; k += 4, line += 3 * kPanel) {
#pragma GCC unroll 3
      for (int j = 0; j < 3; ++j) {
        fetch();
        use(k + j, [&](int v) MIRADA_INLINED { return IntVec(PairVec(halves(j, v)) >> 4); });
      }
      asm("" : "+r"(line));  // reading the lines again is cheaper than keeping them in registers
      use(k + 3,
          [&](int v) MIRADA_INLINED { return IntVec(PairVec(fourth(halves(0, v), halves(1, v), halves(2, v))) >> 4); });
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

// Calls body with the format as a compile-time constant.
template <Format F = Format::bytes, class Body>
MIRADA_INLINE void with_format(Format format, const Body& body) {
  if constexpr (F != Format::float32)
    if (format != F) return with_format<static_cast<Format>(static_cast<int>(F) - 1)>(format, body);
  body(std::integral_constant<Format, F>{});
}

}  // namespace MIRADA_ISA
