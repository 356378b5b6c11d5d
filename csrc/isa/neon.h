// 64-bit Arm with the dot product instructions.
#pragma once

#include <arm_neon.h>

namespace MIRADA_ISA {
constexpr int kLanes = 4;
constexpr int kPanel = 16;
constexpr int kTileRows = 4;  // 16 accumulators, beside the 8 halves of a line of weights
constexpr int kMostStreams = 2;
constexpr int kWeightLocality = 3;
constexpr bool kWinograd = false;
}  // namespace MIRADA_ISA

#include "simd/vectors.h"

namespace MIRADA_ISA {

MIRADA_INLINE Vec max(Vec a, Vec b) { return Vec(vmaxnmq_f32(float32x4_t(a), float32x4_t(b))); }
MIRADA_INLINE Vec min(Vec a, Vec b) { return Vec(vminnmq_f32(float32x4_t(a), float32x4_t(b))); }

MIRADA_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  return Vec(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b)));
}

// A tile takes each operand apart once, and uses the halves several times.
MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  const int32x4_t x = int32x4_t(a), y = int32x4_t(b), low = vmlal_s16(int32x4_t(sum), vmovn_s32(x), vmovn_s32(y));
  return IntVec(vmlal_s16(low, vshrn_n_s32(x, 16), vshrn_n_s32(y, 16)));
}

MIRADA_INLINE PairVec multiply_fraction(PairVec a, PairVec b) {
  return PairVec(vqrdmulhq_s16(int16x8_t(a), int16x8_t(b)));
}

constexpr int kByteOffset = 0;
constexpr bool kByteSumsAreHalves = false;
constexpr bool kHasByteDot = true;
MIRADA_INLINE IntVec add_byte_products(IntVec a, IntVec b, IntVec sum) {
  return IntVec(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
}

MIRADA_INLINE IntVec round_to_int(Vec v) { return IntVec(vcvtnq_s32_f32(float32x4_t(v))); }
MIRADA_INLINE PairVec narrow(IntVec a, IntVec b) { return PairVec(vuzp1q_s16(int16x8_t(a), int16x8_t(b))); }

}  // namespace MIRADA_ISA
