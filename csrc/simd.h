// The vector type and the few operations that differ between instruction sets.
// Every kernel is written against this file and compiled once per set.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define MIRADA_INLINE inline __attribute__((always_inline))

namespace MIRADA_ISA {

#if defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kTileRows = 6;  // 12 accumulators, which leaves 4 of the 16 registers for operands
#else
constexpr int kLanes = 4;
constexpr int kTileRows = 3;
#endif

// Packed weights and stored keys are laid out 16 columns wide on every instruction set.
constexpr int kPanel = 16;
constexpr int kPanelVecs = kPanel / kLanes;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = int16_t __attribute__((vector_size(2 * kLanes)));
using HalfVec = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V>
MIRADA_INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
MIRADA_INLINE void write(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

MIRADA_INLINE Vec splat(float x) { return x - Vec{}; }
MIRADA_INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }
MIRADA_INLINE Vec to_float(Vec v) { return v; }
MIRADA_INLINE Vec abs(Vec v) { return Vec(IntVec(v) & 0x7fffffff); }

#if defined(__AVX2__)

// As the instructions do, these two return b when either side is NaN.
MIRADA_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
MIRADA_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
MIRADA_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }

// Each lane holds two 16-bit integers; both products are added to the lane's sum.
MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  // Given intrinsics, GCC hoists the products of a whole tile and spills the sums.
  IntVec product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
  return sum;
}

MIRADA_INLINE IntVec round_to_int(Vec v) { return IntVec(_mm256_cvtps_epi32(v)); }
MIRADA_INLINE Vec load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
MIRADA_INLINE HalfVec round_to_half(Vec v) { return HalfVec(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

#else

MIRADA_INLINE Vec select(IntVec mask, Vec a, Vec b) { return Vec((mask & IntVec(a)) | (~mask & IntVec(b))); }
MIRADA_INLINE Vec max(Vec a, Vec b) { return select(a > b, a, b); }
MIRADA_INLINE Vec min(Vec a, Vec b) { return select(a < b, a, b); }
MIRADA_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return a * b + sum; }

MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  auto low = [](IntVec v) { return IntVec(BitsVec(v) << 16) >> 16; };
  return IntVec(BitsVec(sum) + BitsVec(low(a) * low(b)) + BitsVec((a >> 16) * (b >> 16)));
}

// For |v| < 2^22: adding 1.5 * 2^23 leaves the rounded integer in the low bits.
MIRADA_INLINE IntVec round_to_int(Vec v) { return IntVec(BitsVec(v + 0x1.8p23f) - 0x4b400000); }

MIRADA_INLINE Vec load(const Half* from) {
  const BitsVec bits = __builtin_convertvector(read<HalfVec>(from), BitsVec);
  const BitsVec size = BitsVec(Vec((bits & 0x7fff) << 13) * 0x1p112f);
  const BitsVec not_finite = BitsVec((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return Vec(size | not_finite | (bits & 0x8000) << 16);
}

// For |v| <= 65504.
MIRADA_INLINE HalfVec round_to_half(Vec v) {
  const BitsVec size = BitsVec(abs(v));
  const BitsVec normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const BitsVec subnormal = BitsVec(round_to_int(abs(v) * 0x1p24f));
  const BitsVec bits = BitsVec(select(abs(v) < 0x1p-14f, Vec(subnormal), Vec(normal)));
  return __builtin_convertvector(bits | (BitsVec(v) >> 16 & 0x8000), HalfVec);
}

#endif

MIRADA_INLINE Vec load(const float* from) { return read<Vec>(from); }
MIRADA_INLINE IntVec load(const int32_t* from) { return read<IntVec>(from); }
MIRADA_INLINE Vec load(const BFloat* from) { return Vec(__builtin_convertvector(read<HalfVec>(from), BitsVec) << 16); }

MIRADA_INLINE void store(float* to, Vec v) { write(to, v); }
MIRADA_INLINE void store(int16_t* to, Vec v) { write(to, __builtin_convertvector(round_to_int(v), ShortVec)); }
// Saturates, so that an extreme value stays a number.
MIRADA_INLINE void store(Half* to, Vec v) { write(to, round_to_half(min(max(v, splat(-65504.f)), splat(65504.f)))); }

// The first `count` lanes, or all of them if there are fewer; the other lanes read as zero.
template <class T>
MIRADA_INLINE Vec load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}

template <class T>
MIRADA_INLINE void store(T* to, Vec v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  T lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

MIRADA_INLINE float sum_of(Vec v) {
  for (int width = kLanes / 2; width; width /= 2)
    for (int i = 0; i < width; ++i) v[i] += v[i + width];
  return v[0];
}

MIRADA_INLINE float max_of(Vec v) {
  for (int width = kLanes / 2; width; width /= 2)
    for (int i = 0; i < width; ++i) v[i] = v[i] > v[i + width] ? v[i] : v[i + width];
  return v[0];
}

}  // namespace MIRADA_ISA
