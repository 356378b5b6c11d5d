// The layouts of a panel of weights. A line is one word for each of the panel's outputs.
//
//   float32  a line for each input.
//   int16    a line for two inputs.
//   int12    three lines for eight inputs. The top 12 bits of their halves are three int16 lines, and `fourth` makes
//            another of their low bits.
//   int8     a line for four inputs, in the order 0, 2, 1, 3, so that two shifts give two int16 lines.
//   codes    of 4 to 8 bits, as codes.h describes.
//   bytes    for each kByteGroup inputs, a line of float scales, then a line for four inputs, each plus kByteOffset.
//
// All integer formats but the last read as int16 lines, so they share a tile and give the same sums in any tile.
#pragma once

#include "matmul/codes.h"

namespace MIRADA_ISA {

// The largest int16 weight that a format reads as, where it is known without looking; otherwise 0.
constexpr int largest_weight(Format format) {
  return format == Format::int12 ? 2047 : format == Format::int8 ? 127 : code_bits(format) ? 8191 : 0;
}

// The words' other bits stay mixed in, which saves masking them; the packer chooses the low bits to allow for that.
template <class Halves>
MIRADA_INLINE Halves fourth(Halves a, Halves b, Halves c) {
  return a << 12 ^ b << 8 ^ c << 4;
}

// Some steps of a panel, or of several panels that are `gap` words apart and read as one wide one.
struct Piece {
  const int32_t *begin, *end;
  int64_t first, depth;  // in steps, and both in whole octets
  int64_t gap;
  Grouping grouping;

  // Whether earlier pieces of the panel have left sums to add to.
  bool continues() const { return first > 0; }

  // The same steps as int16 lines.
  Piece widened(const int32_t* lines) const { return {lines, lines + depth * kPanel, first, depth, 0, {}}; }

  // Vector v of a line.
  MIRADA_INLINE const int32_t* at(const int32_t* line, int v) const {
    return line + v / kPanelVecs * gap + v % kPanelVecs * kLanes;
  }

  // The strip of codes from this step on, in one of the panels.
  template <int Bits>
  MIRADA_INLINE Strip<Bits> strip(int64_t step, int panel = 0) const {
    const int32_t* lines = end - uint64_t(depth - step) / kStripSteps * Bits * kPanel;
    return {begin + panel * gap, lines + panel * gap, grouping, 2 * step};
  }
};

// A chunk of the panel with this index, counted through the parts.
inline Piece piece_of(const Matrix& matrix, int64_t index, int64_t first, int64_t gap = 0) {
  const int64_t depth = std::min(matrix.chunk, matrix.depth - first);
  auto line = [&](int64_t step) { return matrix.panel(index) + matrix.lines_before(step) * kPanel; };
  return {line(first), line(first + depth), first, depth, gap, matrix.grouping};
}

// Calls use(step, column) for each int16 or float line of the piece, where column(v) gives the line's vector v, and
// fetch() before each octet. Steps count from the piece's first.
template <Format F, int Vecs, class Use, class Fetch>
MIRADA_INLINE void read_piece(const Piece piece, const Use& use, Fetch&& fetch) {
  const int32_t* line = piece.begin;
  auto stored = [&](int v, int ahead = 0) MIRADA_INLINED { return load(piece.at(line + ahead * kPanel, v)); };
  if constexpr (F == Format::float32 || F == Format::int16) {
    using Column = std::conditional_t<F == Format::float32, Vec, IntVec>;
    for (int64_t k = 0; k < piece.depth;) {
      fetch();
#pragma GCC unroll 8
      for (int j = 0; j < kOctet; ++j, ++k, line += kPanel)
        use(k, [&](int v) MIRADA_INLINED { return Column(stored(v)); });
    }
  } else if constexpr (F == Format::int12) {
    auto halves = [&](int j, int v) MIRADA_INLINED { return PairBitsVec(stored(v, j)); };
    for (int64_t k = 0; k < piece.depth; k += 4, line += 3 * kPanel) {
      if (k % kOctet == 0) fetch();
#pragma GCC unroll 3
      for (int j = 0; j < 3; ++j) use(k + j, [&](int v) MIRADA_INLINED { return IntVec(PairVec(halves(j, v)) >> 4); });
      asm("" : "+r"(line));  // reading the lines again is cheaper than keeping them in registers
      use(k + 3,
          [&](int v) MIRADA_INLINED { return IntVec(PairVec(fourth(halves(0, v), halves(1, v), halves(2, v))) >> 4); });
    }
  } else if constexpr (F == Format::int8) {
    for (int64_t k = 0; k < piece.depth; k += 2, line += kPanel) {
      if (k % kOctet == 0) fetch();
      use(k, [&](int v) MIRADA_INLINED { return low_bytes(stored(v)); });
      use(k + 1, [&](int v) MIRADA_INLINED { return high_bytes(stored(v)); });
    }
  } else {
    static_assert(Vecs == kPanelVecs);
    for (int64_t k = 0; k < piece.depth; k += kStripSteps)
      piece.strip<code_bits(F)>(k).widen([&](int step, const auto& column) MIRADA_INLINED {
        if (step % kOctet == 0) fetch();
        use(k + step, column);
      });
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
