// Operations on vectors. Every kernel is written against this file and compiled once for each file in isa/.
#pragma once

#include <utility>

#include MIRADA_ISA_HEADER

namespace MIRADA_ISA {

constexpr int kPanelVecs = kPanel / kLanes;
constexpr int kPage = 16;  // tokens whose keys and values are stored together, on every instruction set
constexpr int kPageVecs = kPage / kLanes;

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

MIRADA_INLINE Vec load(const uint8_t* from) {
  const HalfVec halves = __builtin_convertvector(read<NarrowVec>(from), HalfVec);
  return to_float(__builtin_convertvector(halves, IntVec));
}

MIRADA_INLINE Vec load(const Half* from) {
  const BitsVec bits = __builtin_convertvector(read<HalfVec>(from), BitsVec);
  const BitsVec size = BitsVec(Vec((bits & 0x7fff) << 13) * 0x1p112f);
  const BitsVec not_finite = BitsVec((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return Vec(size | not_finite | (bits & 0x8000) << 16);
}

MIRADA_INLINE void store(float* to, Vec v) { write(to, v); }

// A word in every lane. It is read as a float, since that broadcast needs no vector unit.
template <class Lanes>
MIRADA_INLINE Lanes broadcast(const void* word) {
  return Lanes(splat(read<float>(word)));
}

// sums[v] += value * columns[v], across a line of a tile. An instruction set may have a better order for it.
template <class Sum, int Vecs>
MIRADA_INLINE void multiply_add_line(Sum value, const Sum (&columns)[Vecs], Sum* sums) {
#pragma GCC unroll 16
  for (int v = 0; v < Vecs; ++v) sums[v] = multiply_add(value, columns[v], sums[v]);
}

template <class T>
MIRADA_INLINE Vec load_fewer(const T* from, int64_t count) {
  T lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}

#ifndef MIRADA_HAS_MASKS
MIRADA_INLINE void store_fewer(float* to, Vec v, int64_t count) {
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// 2^x for x <= 127, given near_zero(part), which is 2^part from -1/2 to 1/2. At -127 and below it is exactly 0.
template <class Near>
MIRADA_INLINE Vec power_of_two(Vec x, const Near& near_zero) {
  x = max(x, splat(-127.f));
  const IntVec whole = round_to_int(x);
  return near_zero(x - to_float(whole)) * Vec((whole + 127) << 23);
}
#endif

// The first `count` lanes, or all of them if there are fewer; the other lanes read as zero.
template <class T>
MIRADA_INLINE Vec load(const T* from, int64_t count) {
  return __builtin_expect(count >= kLanes, 1) ? load(from) : load_fewer(from, count);
}

MIRADA_INLINE void store(float* to, Vec v, int64_t count) {
  __builtin_expect(count >= kLanes, 1) ? store(to, v) : store_fewer(to, v, count);
}

// So many 32-bit words, which need not exist.
MIRADA_INLINE void prefetch(const void* from, int64_t words) {
  for (int64_t i = 0; i < words; i += 16) __builtin_prefetch(static_cast<const int32_t*>(from) + i);
}

template <int Distance, class Lanes, size_t... Lane>
MIRADA_INLINE Lanes swapped(Lanes v, std::index_sequence<Lane...>) {
  return Lanes{v[Lane ^ Distance]...};
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class Lanes>
MIRADA_INLINE Lanes swapped(Lanes v) {
  return swapped<Distance>(v, std::make_index_sequence<kLanes>{});
}

// Of a Vec, or of a BitsVec, whose sum may wrap around.
template <int Distance = kLanes / 2, class Lanes>
MIRADA_INLINE auto sum_of(Lanes v) {
  if constexpr (Distance) return sum_of<Distance / 2>(v + swapped<Distance>(v));
  return v[0];
}

template <int Distance = kLanes / 2>
MIRADA_INLINE float max_of(Vec v) {
  if constexpr (Distance) return max_of<Distance / 2>(max(v, swapped<Distance>(v)));
  return v[0];
}

MIRADA_INLINE BitsVec larger(BitsVec a, BitsVec b) { return a > b ? a : b; }

template <int Distance = kLanes / 2>
MIRADA_INLINE uint32_t largest_of(BitsVec v) {
  if constexpr (Distance) return largest_of<Distance / 2>(larger(v, swapped<Distance>(v)));
  return v[0];
}

}  // namespace MIRADA_ISA
