// What an instruction set must provide, in portable code. The other files here give the same results faster.
#pragma once

namespace MIRADA_ISA {
constexpr int kLanes = 4;
constexpr int kPanel = 16;          // outputs whose weights are stored together
constexpr int kTileRows = 3;        // rows whose sums with a panel stay in registers
constexpr int kMostStreams = 2;     // panels that a tile of few rows reads side by side
constexpr int kWeightLocality = 3;  // of prefetched weights, as __builtin_prefetch takes it
constexpr bool kWinograd = false;   // whether the chip has pipes that add, beside those that multiply
}  // namespace MIRADA_ISA

#include "simd/vectors.h"

namespace MIRADA_ISA {

// If a is NaN, these two give b.
MIRADA_INLINE Vec max(Vec a, Vec b) { return Vec(((a > b) & IntVec(a)) | (~(a > b) & IntVec(b))); }
MIRADA_INLINE Vec min(Vec a, Vec b) { return Vec(((a < b) & IntVec(a)) | (~(a < b) & IntVec(b))); }

MIRADA_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return a * b + sum; }

// Each lane holds two 16-bit integers; both products are added to the lane's sum.
MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  auto low = [](IntVec v) { return IntVec(BitsVec(v) << 16) >> 16; };
  return IntVec(BitsVec(sum) + BitsVec(low(a) * low(b)) + BitsVec((a >> 16) * (b >> 16)));
}

// a * b / 2^15 in each half, rounded to the nearest with ties up. They are not both -2^15.
MIRADA_INLINE PairVec multiply_fraction(PairVec a, PairVec b) {
  using Wide = int32_t __attribute__((vector_size(8 * kLanes)));
  const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_convertvector((product + 0x4000) >> 15, PairVec);
}

// Each lane holds four bytes, and their products are added to the lane's sum. Those of `a` carry kByteOffset.
constexpr int kByteOffset = 0;
constexpr bool kByteSumsAreHalves = false;
constexpr bool kHasByteDot = false;  // whether one instruction does this
MIRADA_INLINE IntVec add_byte_products(IntVec a, IntVec b, IntVec sum) {
  return multiply_add(high_bytes(a), high_bytes(b), multiply_add(low_bytes(a), low_bytes(b), sum));
}

// For |v| < 2^22: adding 1.5 * 2^23 leaves the rounded integer in the low bits.
MIRADA_INLINE IntVec round_to_int(Vec v) { return IntVec(BitsVec(v + 0x1.8p23f) - 0x4b400000); }

// The lanes of a, then those of b, each of which fits 16 bits.
MIRADA_INLINE PairVec narrow(IntVec a, IntVec b) {
  const ShortVec halves[] = {__builtin_convertvector(a, ShortVec), __builtin_convertvector(b, ShortVec)};
  return read<PairVec>(halves);
}

}  // namespace MIRADA_ISA
