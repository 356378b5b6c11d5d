// AVX-512 with VNNI.
#pragma once

// GCC 12 takes the undefined vectors in its own header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace MIRADA_ISA {
constexpr int kLanes = 16;
constexpr int kPanel = 32;
constexpr int kTileRows = 8;     // 16 accumulators, which leaves room for the operands of Winograd's inner product
constexpr int kMostStreams = 1;  // on Zen 5, one stream with prefetching is a seventh faster than four without
#ifndef MIRADA_ZEN
constexpr int kWeightLocality = 3;
constexpr bool kWinograd = false;  // on Intel's chips, adding and multiplying share two ports
#endif
}  // namespace MIRADA_ISA

#include "simd/vectors.h"

namespace MIRADA_ISA {

MIRADA_INLINE Vec max(Vec a, Vec b) { return Vec(_mm512_max_ps(__m512(a), __m512(b))); }
MIRADA_INLINE Vec min(Vec a, Vec b) { return Vec(_mm512_min_ps(__m512(a), __m512(b))); }
MIRADA_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  return Vec(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(sum)));
}

MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // given the intrinsic, GCC copies the sums about
  return sum;
}

MIRADA_INLINE PairVec multiply_fraction(PairVec a, PairVec b) {
  return PairVec(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

constexpr int kByteOffset = 128;
constexpr bool kByteSumsAreHalves = false;
constexpr bool kHasByteDot = true;
MIRADA_INLINE IntVec add_byte_products(IntVec a, IntVec b, IntVec sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

#define MIRADA_HAS_MASKS

MIRADA_INLINE __mmask16 first_lanes(int64_t count) { return count > 0 ? (1u << count) - 1 : 0; }
MIRADA_INLINE Vec load_fewer(const float* from, int64_t count) {
  return Vec(_mm512_maskz_loadu_ps(first_lanes(count), from));
}
MIRADA_INLINE void store_fewer(float* to, Vec v, int64_t count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), __m512(v));
}

template <class Near>
MIRADA_INLINE Vec power_of_two(Vec x, const Near& near_zero) {
  const Vec part = Vec(_mm512_reduce_ps(__m512(x), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  const __mmask16 kept = _mm512_cmp_ps_mask(__m512(x), _mm512_set1_ps(-125.f), _CMP_GT_OQ);
  return Vec(_mm512_maskz_scalef_ps(kept, __m512(near_zero(part)), __m512(x - part)));
}

MIRADA_INLINE IntVec round_to_int(Vec v) { return IntVec(_mm512_cvtps_epi32(__m512(v))); }

MIRADA_INLINE PairVec narrow(IntVec a, IntVec b) {
  const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
  return PairVec(_mm512_permutexvar_epi64(order, _mm512_packs_epi32(__m512i(a), __m512i(b))));
}

}  // namespace MIRADA_ISA
