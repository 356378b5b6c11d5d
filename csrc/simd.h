// Operations on vectors. Every kernel is written against this file and compiled once for each file in isa/.
#pragma once

#include <utility>

#include MIRADA_ISA_HEADER

namespace MIRADA_ISA {

// Packed weights and stored keys are laid out 16 columns wide on every instruction set.
constexpr int kPanel = 16;
constexpr int kPanelVecs = kPanel / kLanes;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <size_t... Lane>
MIRADA_INLINE Vec splat(float x, std::index_sequence<Lane...>) {
  return Vec{(void(Lane), x)...};
}

// It keeps the bits as they are, so it serves for integers too.
MIRADA_INLINE Vec splat(float x) { return splat(x, std::make_index_sequence<kLanes>{}); }
MIRADA_INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }
MIRADA_INLINE Vec to_float(Vec v) { return v; }
MIRADA_INLINE Vec abs(Vec v) { return Vec(IntVec(v) & 0x7fffffff); }

MIRADA_INLINE Vec load(const float* from) { return read<Vec>(from); }
MIRADA_INLINE IntVec load(const int32_t* from) { return read<IntVec>(from); }
MIRADA_INLINE Vec load(const BFloat* from) { return Vec(__builtin_convertvector(read<HalfVec>(from), BitsVec) << 16); }

MIRADA_INLINE Vec load(const Half* from) {
  const BitsVec bits = __builtin_convertvector(read<HalfVec>(from), BitsVec);
  const BitsVec size = BitsVec(Vec((bits & 0x7fff) << 13) * 0x1p112f);
  const BitsVec not_finite = BitsVec((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return Vec(size | not_finite | (bits & 0x8000) << 16);
}

MIRADA_INLINE void store(float* to, Vec v) { write(to, v); }
MIRADA_INLINE void store(int16_t* to, Vec v) { write(to, __builtin_convertvector(round_to_int(v), ShortVec)); }

// sums[v] += value * columns[v], across a panel. An instruction set may have a better order for it.
template <class Sum>
MIRADA_INLINE void multiply_add_line(Sum value, const Sum* columns, Sum* sums) {
#pragma GCC unroll 16
  for (int v = 0; v < kPanelVecs; ++v) sums[v] = multiply_add(value, columns[v], sums[v]);
}

// The first `count` lanes, or all of them if there are fewer; the other lanes read as zero.
template <class T>
MIRADA_INLINE Vec load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}

MIRADA_INLINE void store(float* to, Vec v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Two vectors as 16-bit integers.
MIRADA_INLINE void store(int16_t* to, Vec a, Vec b) { write(to, narrow(round_to_int(a), round_to_int(b))); }

template <int Distance, size_t... Lane>
MIRADA_INLINE Vec swapped(Vec v, std::index_sequence<Lane...>) {
  return Vec{v[Lane ^ Distance]...};
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance>
MIRADA_INLINE Vec swapped(Vec v) {
  return swapped<Distance>(v, std::make_index_sequence<kLanes>{});
}

template <int Distance = kLanes / 2>
MIRADA_INLINE float sum_of(Vec v) {
  if constexpr (Distance) return sum_of<Distance / 2>(v + swapped<Distance>(v));
  return v[0];
}

template <int Distance = kLanes / 2>
MIRADA_INLINE float max_of(Vec v) {
  if constexpr (Distance) return max_of<Distance / 2>(max(v, swapped<Distance>(v)));
  return v[0];
}

}  // namespace MIRADA_ISA
