// AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

namespace MIRADA_ISA {
constexpr int kLanes = 16;
constexpr int kTileRows = 8;  // two sums start in a cycle, and each takes four
}  // namespace MIRADA_ISA

#include "../vectors.h"

namespace MIRADA_ISA {

MIRADA_INLINE Vec max(Vec a, Vec b) { return Vec(_mm512_max_ps(__m512(a), __m512(b))); }
MIRADA_INLINE Vec min(Vec a, Vec b) { return Vec(_mm512_min_ps(__m512(a), __m512(b))); }
MIRADA_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  return Vec(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(sum)));
}

MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  return IntVec(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

constexpr int kByteOffset = 90;
constexpr bool kByteSumsAreHalves = false;
MIRADA_INLINE IntVec add_byte_products(IntVec a, IntVec b, IntVec sum) {
  return IntVec(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

MIRADA_INLINE IntVec round_to_int(Vec v) { return IntVec(_mm512_cvtps_epi32(__m512(v))); }

MIRADA_INLINE PairVec narrow(IntVec a, IntVec b) {
  const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
  return PairVec(_mm512_permutexvar_epi64(order, _mm512_packs_epi32(__m512i(a), __m512i(b))));
}

}  // namespace MIRADA_ISA
