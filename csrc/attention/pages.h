// The KV cache. A page has 16 tokens of one head, in lines of 16 words, so that keys and values both read as panels:
//
//   keys     [dim, 16 tokens]
//   values   [dim / 16, 16 tokens, 16]
//   scales   [3, 16 tokens] floats: a key's scale, and a value's scale as its base-2 logarithm and as its inverse
//
// A word is a float, or two 16-bit integers that are neighbours on the axis that a product sums over.
#pragma once

#include "simd/quantise.h"
#include "simd/tile.h"

namespace MIRADA_ISA {

constexpr int64_t kSpan = 256;   // keys whose weighted values are summed at once
constexpr int kWeightBits = 13;  // a span of such weights times such values just fits 31 bits
constexpr float kLargestValue = 1023;
constexpr float kLargestKey = 16383;  // and query, so that the sum of the two fits 16 bits

template <class Word>
struct Pages {
  static constexpr bool kInteger = std::is_integral_v<Word>;
  static constexpr int kPacked = kInteger ? 2 : 1;

  Word* data;
  int64_t count, heads, dim, padded, to_values, to_scales;

  explicit Pages(const Cache& cache)
      : data(static_cast<Word*>(cache.data)),
        count(cache.pages),
        heads(cache.heads),
        dim(cache.dim),
        padded(round_up(dim, kPage)),
        to_values(padded / kPacked * kPage),
        to_scales(2 * to_values) {}

  Word* at(int64_t page, int64_t head) const { return data + (head * count + page) * (to_scales + 3 * kPage); }
  const float* scales(const Word* page, int line) const {
    return reinterpret_cast<const float*>(page + to_scales) + line * kPage;
  }

  // A query or a key as words. Returns its scale.
  MIRADA_INLINE float spell(const float* x, Word* out) const {
    if constexpr (kInteger) return quantise(x, dim, padded, reinterpret_cast<int16_t*>(out), kLargestKey);
    for (int64_t d = 0; d < padded; d += kLanes) write(out + d, load(x + d, dim - d));
    return 1;
  }

  // A value that is not finite is stored as zeros. Even with a weight of 0 it would spoil the rows before it, whose
  // blocks other requests may share. The token's own state stays as it is.
  void put(int64_t slot, int64_t head, const float* key, const float* value) const {
    const size_t token = size_t(slot) % kPage, dim = this->dim, padded = this->padded;
    Word *page = at(size_t(slot) / kPage, head), *values = page + to_values + token / kPacked * kPage;
    alignas(64) Word words[kMostDim + kLanes];
    const float key_scale = spell(key, words), peak = peak_of(value, dim);
    const bool finite = std::isfinite(peak);
    const float scale = kInteger && finite ? std::max(peak / kLargestValue, 0x1p-40f) : 1, factor = 1 / scale;
    for (size_t first = 0; first < padded / kPacked; first += kOctet)
#pragma GCC unroll 8
      for (size_t j = 0; j < kOctet; ++j) page[(first + j) * kPage + token] = read<Word>(words + first + j);
    const float own[] = {key_scale, std::log2(scale), factor};
    for (int line = 0; line < 3; ++line) write(page + to_scales + line * kPage + token, own[line]);
    // Values are read before they are written, so they come last: a read would first map the system's page of zeros.
    for (size_t d = 0; d < padded; d += kLanes) {
      Word* to = values + d / kPage * (kPage / kPacked * kPage) + d % kPage;
      const Vec v = finite ? load(value + d, dim - d) * factor : Vec{};
      if constexpr (kInteger) {
        const int shift = token % 2 * 16;
        write(to, (BitsVec(load(to)) & (0xffff0000u >> shift)) | (BitsVec(round_to_int(v)) & 0xffff) << shift);
      } else {
        store(to, v);
      }
    }
  }
};

template <class Body>
void with_word(bool integer, const Body& body) {
  integer ? body(int32_t{}) : body(float{});
}

}  // namespace MIRADA_ISA
