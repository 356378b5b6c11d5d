// Rows of floats as integers. Each function returns the scale that gives the row back.
//
// No sum of products can overflow, whatever the values. A group of whole bytes is too short to, and otherwise both
// sides of a product are scaled to a Euclidean length under the square root of the largest sum, and the Cauchy-Schwarz
// inequality does the rest. Sums are then exact, so their order does not matter. For 16 bits the rounding error follows
// a row's length, not its largest value, and an outlier costs no more than it would after a rotation.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace MIRADA_ISA {

constexpr float kLongestRow = 46200;  // the gap to 2^15.5 covers float error
constexpr float kLargestInt16 = 32760;

// Where bytes are summed in halves.
constexpr float kLargestHalfByte = 90;  // with its offset, and times another, two of them sum to under 2^15
constexpr float kLongestBytes = 178;    // for the 16 that meet in a 16-bit sum: 2^7.5, less what rounding may add

struct Extent {
  float peak, length;  // the length is in peaks, so that squaring cannot overflow; NaN if any value is not finite
  float scale_for(float top) const { return std::isnan(length) ? length : peak / top; }
};

// The largest magnitude, which is not finite if any value is not.
MIRADA_INLINE float peak_of(const float* x, int64_t count) {
  BitsVec sizes{};  // as integers, NaN is the largest of all
  for (int64_t i = 0; i < count; i += kLanes) sizes = larger(sizes, BitsVec(abs(load(x + i, count - i))));
  const uint32_t bits = largest_of(sizes);
  return read<float>(&bits);
}

template <class T>
MIRADA_INLINE Extent extent_of(const T* x, int64_t count) {
  Vec peaks{}, even{}, odd{};
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const Vec a = load(x + i, count - i), b = load(x + i + kLanes, count - i - kLanes);
    peaks = max(peaks, max(abs(a), abs(b)));
    even = multiply_add(a, a, even);
    odd = multiply_add(b, b, odd);
  }
  const float peak = std::max(max_of(peaks), 1e-30f);
  if (__builtin_expect(peak > 1e-15f && peak < 1e15f, 1)) return {peak, std::sqrt(sum_of(even + odd)) / peak};
  Vec squares{};  // the plain ones may have left the range of floats
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = load(x + i, count - i) * (1.f / peak);
    squares = multiply_add(value, value, squares);
  }
  return {peak, std::sqrt(sum_of(squares))};
}

// How a row becomes 16-bit integers: each value is multiplied by `factor`, and `scale` undoes that.
struct Rounding {
  float factor, scale;

  template <class T>
  MIRADA_INLINE Rounding(const T* x, int64_t count, float largest) {
    const Extent extent = extent_of(x, count);
    const float longest = kLongestRow - 0.5f * std::sqrt(float(count));  // rounding lengthens a row
    const float top = std::min(largest, longest / extent.length);
    factor = top / extent.peak;
    scale = extent.scale_for(top);
  }

  // The next 2 * kLanes values, of which those past `count` are zeros.
  template <class T>
  MIRADA_INLINE IntVec words(const T* x, int64_t count) const {
    return IntVec(
        narrow(round_to_int(load(x, count) * factor), round_to_int(load(x + kLanes, count - kLanes) * factor)));
  }
};

// Writes zeros from `count` up to `padded`, and may write them up to the next multiple of 32.
template <class T>
MIRADA_INLINE float quantise(const T* x, int64_t count, int64_t padded, int16_t* out, float largest = kLargestInt16) {
  const Rounding rounding(x, count, largest);
  for (int64_t i = 0; i < padded; i += 2 * kLanes) write(out + i, rounding.words(x + i, count - i));
  return rounding.scale;
}

// Where bytes are summed in halves: the greatest length, in peaks, of the bytes that meet in one 16-bit sum. In each
// run, those are the first two of every four bytes, or the last two.
inline float longest_half(const float* x, int64_t count, float peak) {
  const float shrink = 1.f / peak;
  Vec longest{};
  for (int64_t i = 0; i < count; i += kByteRun) {
    Vec squares{};
    for (int j = 0; j < kByteRun; j += kLanes) {
      const Vec value = load(x + i + j) * shrink;
      squares = multiply_add(value, value, squares);
    }
    squares += swapped<1>(squares);
    longest = max(longest, squares + swapped<4 % kLanes>(squares));
  }
  return std::sqrt(max_of(longest));
}

// A group of rotated values, as bytes plus `offset`.
MIRADA_INLINE float quantise(const float* x, int64_t count, int offset, uint8_t* out) {
  const float largest = peak_of(x, count), peak = std::max(largest, 1e-30f);
  const float top =
      kByteSumsAreHalves ? std::min(kLargestHalfByte, kLongestBytes / longest_half(x, count, peak)) : 127.f;
  const float factor = top / peak;
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const PairVec values = narrow(round_to_int(load(x + i) * factor), round_to_int(load(x + i + kLanes) * factor));
    write(out + i, __builtin_convertvector(values + int16_t(offset), ByteVec));
  }
  return peak / top + 0.f * largest;  // infinity becomes NaN too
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
