// Rows of floats as integers. Each function returns the scale that gives the row back.
//
// No sum of products can overflow, whatever the values. Both sides of a product are scaled to a Euclidean length
// under the square root of the largest sum, and the Cauchy-Schwarz inequality does the rest. Sums are then exact, so
// their order does not matter. For 16 bits the rounding error follows a row's length, not its largest value, and an
// outlier costs no more than it would after a rotation.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace MIRADA_ISA {

constexpr float kLongestRow = 46200;  // the gap to 2^15.5 covers float error
constexpr float kLargestByte = 90;    // with its offset, and times another, two of them sum to under 2^15
constexpr float kLongestBytes = 178;  // for the 16 that meet in a 16-bit sum: 2^7.5, less what rounding may add

struct Extent {
  float peak, length;  // the length is in peaks, so that squaring cannot overflow; NaN if any value is not finite
  float scale_for(float top) const { return std::isnan(length) ? length : peak / top; }
};

template <class T>
MIRADA_INLINE Extent extent_of(const T* x, int64_t count) {
  Vec peaks[2] = {}, squares[2] = {};
  for (int64_t i = 0; i < count; i += 2 * kLanes)
    for (int v = 0; v < 2; ++v) peaks[v] = max(peaks[v], abs(load(x + i + v * kLanes, count - i - v * kLanes)));
  const float peak = std::max(max_of(max(peaks[0], peaks[1])), 1e-30f), shrink = 1.f / peak;
  for (int64_t i = 0; i < count; i += 2 * kLanes)
    for (int v = 0; v < 2; ++v) {
      const Vec value = load(x + i + v * kLanes, count - i - v * kLanes) * shrink;
      squares[v] = multiply_add(value, value, squares[v]);
    }
  return {peak, std::sqrt(sum_of(squares[0] + squares[1]))};
}

// Writes zeros from `count` up to `padded`, and may write them up to the next multiple of 32.
template <class T>
MIRADA_INLINE float quantise(const T* x, int64_t count, int64_t padded, int16_t* out, float largest = 32760) {
  const Extent extent = extent_of(x, count);
  const float longest = kLongestRow - 0.5f * std::sqrt(float(count));  // rounding lengthens a row
  const float top = std::min(largest, longest / extent.length), factor = top / extent.peak;
  for (int64_t i = 0; i < padded; i += 2 * kLanes)
    store(out + i, load(x + i, count - i) * factor, load(x + i + kLanes, count - i - kLanes) * factor);
  return extent.scale_for(top);
}

// `count` is a multiple of kByteGroup. In each group, the first two of every four bytes meet in one 16-bit sum, and
// the last two in another.
inline float quantise(const float* x, int64_t count, int offset, uint8_t* out) {
  Vec peaks{}, longest{}, not_finite{};
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(peaks, abs(load(x + i)));
  const float peak = std::max(max_of(peaks), 1e-30f), shrink = 1.f / peak;
  for (int64_t i = 0; i < count; i += kByteGroup) {
    Vec squares{};
    for (int j = 0; j < kByteGroup; j += kLanes) {
      const Vec value = load(x + i + j) * shrink;
      squares = multiply_add(value, value, squares);
    }
    squares += swapped<1>(squares);
    if constexpr (kLanes > 4) squares += swapped<4 % kLanes>(squares);
    if constexpr (kLanes > 8) squares += swapped<8 % kLanes>(squares);
    longest = max(longest, squares);
    not_finite += squares * 0.f;
  }
  const Extent extent{peak, std::sqrt(max_of(longest) + sum_of(not_finite))};
  const float top = std::min(kLargestByte, kLongestBytes / extent.length), factor = top * shrink;
  using ByteVec = uint8_t __attribute__((vector_size(2 * kLanes)));
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const PairVec values = narrow(round_to_int(load(x + i) * factor), round_to_int(load(x + i + kLanes) * factor));
    write(out + i, __builtin_convertvector(values + int16_t(offset), ByteVec));
  }
  return extent.scale_for(top);
}

// Spreads each value over its block of 64, so that 8 bits lose less to an outlier. It is a Hadamard matrix between two
// sets of signs, which keep a constant row flat too. It preserves products, and undoes itself.
template <class T>
void rotate_blocks(const T* x, int64_t count, int64_t padded, float* out) {
  constexpr int kVecs = kRotated / kLanes;
  static constexpr struct Signs {
    float flat[kRotated] = {}, halves[4][kLanes] = {};
    constexpr Signs() {
      for (int i = 0; i < kRotated; ++i) flat[i] = __builtin_parity(i & i >> 3) ? -0.35355339f : 0.35355339f;
      for (int stage = 0; stage < 4; ++stage)
        for (int i = 0; i < kLanes; ++i) halves[stage][i] = i >> stage & 1 ? -1 : 1;
    }
  } signs;
  for (int64_t first = 0; first < padded; first += kRotated) {
    Vec block[kVecs];
#pragma GCC unroll 16
    for (int i = 0; i < kVecs; ++i) {
      Vec v = load(x + first + i * kLanes, count - first - i * kLanes) * load(signs.flat + i * kLanes);
      v = multiply_add(v, load(signs.halves[0]), swapped<1>(v));
      v = multiply_add(v, load(signs.halves[1]), swapped<2>(v));
      if constexpr (kLanes > 4) v = multiply_add(v, load(signs.halves[2]), swapped<4 % kLanes>(v));
      if constexpr (kLanes > 8) v = multiply_add(v, load(signs.halves[3]), swapped<8 % kLanes>(v));
      block[i] = v;
    }
#pragma GCC unroll 4
    for (int distance = 1; distance < kVecs; distance *= 2)
#pragma GCC unroll 16
      for (int i = 0; i < kVecs; ++i)
        if (!(i & distance)) {
          const Vec a = block[i], b = block[i + distance];
          block[i] = a + b, block[i + distance] = a - b;
        }
#pragma GCC unroll 16
    for (int i = 0; i < kVecs; ++i) store(out + first + i * kLanes, block[i] * load(signs.flat + i * kLanes));
  }
}

}  // namespace MIRADA_ISA
