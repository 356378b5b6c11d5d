// Weights as codes of 4, 5, 6 or 8 bits, on a line of their own for each group of inputs.
//
// A panel is a run of spans, each of kCodeSpan inputs. A span has a header, and then as many lines for each strip of 32
// inputs as a code has bits.
//
// The header holds pairs of 16-bit numbers, in the units of the output's int16 weights. With offsets, a group has one
// pair: its reach, which is its step times 2^(bits - 1), and the weight of code 0. Without, the middle code is zero,
// and a pair is the reaches of two groups. With units, the first line is a pair of factors, and each number is a byte
// that is multiplied with one of them, so that a line holds two pairs.
//
// A 4-bit weight is its code times a whole step, plus a floor. That lets few rows be multiplied with the codes
// themselves, with the same sums. Wider codes have steps that are too fine to be whole, so each weight is rounded.
#pragma once

#include "kernels.h"
#include "simd/tile.h"

namespace MIRADA_ISA {

constexpr int kStripSteps = kStrip / 2;

// Bits of a 16-bit half, which become bits of a wide code at the top of that half: (half << shift) & mask.
struct Field {
  int line, shift;
  uint16_t mask;
};

// Each line has a wide code at the top of its halves and one at the bottom, since one instruction isolates those. The
// bits between them run on from line to line, so each of the other codes is in one or two parts.
constexpr Field field_of(int bits, int step, int part) {
  const int rest = 16 - bits, between = rest - bits;
  if (step < 2 * bits) return {step % bits, step < bits ? 0 : rest, uint16_t(part ? 0 : 0xffff << rest)};
  const int begin = (step - 2 * bits) * bits, skipped = begin % between, first = std::min(bits, between - skipped);
  const int low = part ? first : 0, count = part ? bits - first : first;
  return {begin / between + part, between + (part ? first : -skipped), uint16_t(((1 << count) - 1) << (rest + low))};
}

template <int Half, size_t... Index>
MIRADA_INLINE PairVec both_halves(PairVec pairs, std::index_sequence<Index...>) {
  return PairVec{pairs[Index / 2 * 2 + Half]...};
}

// One half of each lane, in both.
template <int Half>
MIRADA_INLINE PairVec both_halves(PairVec pairs) {
  return both_halves<Half>(pairs, std::make_index_sequence<2 * kLanes>{});
}

// A group's weights are centre + reach * (code / 2^(bits - 1) - 1). Both halves of a lane are the same.
struct Level {
  PairVec reach, centre;

  MIRADA_INLINE PairVec whole_step() const { return multiply_fraction(reach, PairVec{} + 4096); }
};

// One strip of one panel.
template <int Bits>
struct Strip {
  const int32_t *header, *lines;
  Grouping grouping;
  int64_t first;  // the span's inputs before it

  // Of the group that holds this input of the strip.
  MIRADA_INLINE void read_levels(int input, Level (&levels)[kPanelVecs]) const {
    const uint32_t group = uint32_t(first + input) >> __builtin_ctz(grouping.size);
    const bool offsets = Bits != 6 && grouping.offsets;
    const uint32_t pair = offsets ? group : group / 2;
    PairVec pairs[kPanelVecs];
    if (grouping.units) {
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVecs; ++v) {
        const PairBitsVec bytes = read<PairBitsVec>(header + (1 + pair / 2) * kPanel + v * kLanes);
        const PairVec fractions = PairVec(pair % 2 ? bytes & 0xff00 : bytes << 8);
        pairs[v] = multiply_fraction(fractions, read<PairVec>(header + v * kLanes));
      }
    } else {
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVecs; ++v) pairs[v] = read<PairVec>(header + pair * kPanel + v * kLanes);
    }
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVecs; ++v) {
      const PairVec low = both_halves<0>(pairs[v]);
      if (offsets)
        levels[v] = {low, PairVec(PairBitsVec(low) + PairBitsVec(both_halves<1>(pairs[v])))};
      else
        levels[v] = {group % 2 ? both_halves<1>(pairs[v]) : low, PairVec{}};
    }
  }

  // 4-bit codes as they are. Wider ones as fractions of the reach, from -1 up, in 16 bits.
  MIRADA_INLINE PairBitsVec codes(int step, int v) const {
    auto halves = [&](int line) MIRADA_INLINED { return read<PairBitsVec>(lines + line * kPanel + v * kLanes); };
    if constexpr (Bits == 4) {
      return step % 4 == 3 ? halves(step / 4) >> 12 : halves(step / 4) >> step % 4 * 4 & 15;
    } else {
      const Field a = field_of(Bits, step, 0), b = field_of(Bits, step, 1);
      if (step >= Bits && step < 2 * Bits) return halves(a.line) << a.shift;
      const PairBitsVec part = halves(a.line) << a.shift & a.mask;
      return b.mask ? part | (halves(b.line) << b.shift & b.mask) : part;
    }
  }

  // Calls use(step, column) for each int16 line, where column(v) gives the line's vector v.
  template <class Use>
  MIRADA_INLINE void widen(const Use& use) {
    Level levels[kPanelVecs];
    read_levels(0, levels);
    PairBitsVec steps[kPanelVecs], floors[kPanelVecs];
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVecs; ++v) {
      steps[v] = PairBitsVec(levels[v].whole_step());
      floors[v] = PairBitsVec(levels[v].centre) - (steps[v] << 3);
    }
#pragma GCC unroll 16
    for (int step = 0; step < kStripSteps; ++step) {
      if (Bits != 4 && step == kOctet && grouping.size < kStrip) read_levels(kStrip / 2, levels);
      if (Bits != 4) asm("" : "+r"(lines));  // reading the lines again is cheaper than keeping them in registers
      use(step, [&](int v) MIRADA_INLINED {
        if constexpr (Bits == 4) return IntVec(codes(step, v) * steps[v] + floors[v]);
        const PairBitsVec weights = PairBitsVec(multiply_fraction(PairVec(codes(step, v)), levels[v].reach));
        return IntVec(Bits == 6 ? weights : weights + PairBitsVec(levels[v].centre));
      });
    }
  }
};

// ---- pack_codes.cpp

// One output's codes and groups, padded as its packing is.
struct CodedRow {
  uint8_t* codes;
  float *scales, *offsets;  // [groups]
  const float* units;       // [spans, 2], or [spans] without offsets, if the packing has units
};

// Writes the output's words side by side, and returns its scale. `spare` has room for its weights.
float pack_codes(const CodedRow& row, const Packing& packing, float* spare, uint32_t* out);

// Finds codes and groups for an output's weights.
void fit_codes(const float* weights, const Packing& packing, const CodedRow& row, float* units);

}  // namespace MIRADA_ISA
