#pragma once

#include <immintrin.h>

namespace MIRADA_ISA {
constexpr int kLanes = 8;
constexpr int kPanel = 16;
constexpr int kTileRows = 6;  // 12 accumulators, which leaves 4 of the 16 registers for operands
constexpr int kMostStreams = 4;
constexpr int kWeightLocality = 3;
constexpr bool kWinograd = false;
}  // namespace MIRADA_ISA

#include "simd/vectors.h"

namespace MIRADA_ISA {

MIRADA_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
MIRADA_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
MIRADA_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }

#ifndef MIRADA_HAS_VNNI
MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  // Given intrinsics, GCC hoists the products of a whole tile and spills the sums.
  IntVec product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
  return sum;
}

// Both products before both additions: on Zen 3 that order is 3% faster.
MIRADA_INLINE void multiply_add_line(IntVec value, const IntVec (&columns)[2], IntVec* sums) {
  IntVec product;
  asm("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "=&x"(product), "+&x"(value)
      : "x"(columns[0]), "x"(columns[1]));
}

// No instruction sums four bytes' products, so each half of a lane sums two, in 16 bits.
constexpr int kByteOffset = 90;
constexpr bool kByteSumsAreHalves = true;
constexpr bool kHasByteDot = false;
MIRADA_INLINE IntVec add_byte_products(IntVec a, IntVec b, IntVec sum) {
  IntVec product;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
  return sum;
}
#endif

MIRADA_INLINE PairVec multiply_fraction(PairVec a, PairVec b) {
  return PairVec(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

MIRADA_INLINE IntVec round_to_int(Vec v) { return IntVec(_mm256_cvtps_epi32(v)); }

MIRADA_INLINE PairVec narrow(IntVec a, IntVec b) {
  return PairVec(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(a), __m256i(b)), 0xd8));
}

}  // namespace MIRADA_ISA
