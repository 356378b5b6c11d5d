// Laying out one output's codes, as codes.h describes.
#include "matmul/formats.h"
#include "simd/quantise.h"

namespace MIRADA_ISA {
namespace {

constexpr float kLargestNumber = 16000;  // in a header: a factor may be twice a number, and a centre is two of them
constexpr float kLargestError = 8;       // of a weight: a whole step is off by a half, and counts up to eight times

// The low nibbles of bytes 0, 2, 4 and 6, side by side.
MIRADA_INLINE uint32_t even_nibbles(uint64_t bytes) {
  bytes &= 0x000f000f000f000f;
  bytes |= bytes >> 12;
  return uint16_t(bytes | bytes >> 24);
}

template <int Bits>
MIRADA_INLINE void pack_strip(const uint8_t* codes, uint32_t* out) {
  uint32_t words[Bits] = {};
  if constexpr (Bits == 4) {
    for (int line = 0; line < Bits; ++line) {
      const uint64_t bytes = read<uint64_t>(codes + 8 * line);
      words[line] = even_nibbles(bytes) | even_nibbles(bytes >> 8) << 16;
    }
  } else {
#pragma GCC unroll 16
    for (int step = 0; step < kStripSteps; ++step) {
      const uint32_t fractions = uint32_t(codes[2 * step] | codes[2 * step + 1] << 16) << (16 - Bits) ^ 0x80008000;
      const Field a = field_of(Bits, step, 0), b = field_of(Bits, step, 1);
      words[a.line] |= (fractions & a.mask * 0x10001u) >> a.shift;
      if (b.mask) words[b.line] |= (fractions & b.mask * 0x10001u) >> b.shift;
    }
  }
  std::copy_n(words, Bits, out);
}

uint32_t pair_of(float low, float high) {
  return uint16_t(std::lrint(low)) | uint32_t(uint16_t(std::lrint(high))) << 16;
}

// Numbers that are whole multiples of a unit, as bytes. The bytes are made as large as fits, so that their factor fits.
struct Multiples {
  float to_byte, factor;

  Multiples(const float* numbers, int64_t count, float unit, float gain) {
    float largest = 0;
    for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(numbers[i]));
    const float most = largest > 0 ? std::rint(largest / std::abs(unit)) : 0;
    const float stretch = most > 0 ? std::max(1.f, std::floor(127 / most)) : 0;
    to_byte = most > 0 ? stretch / unit : 0;
    factor = most > 0 ? unit * gain * 128 / stretch : 0;
  }
  uint8_t byte(float number) const { return std::lrint(number * to_byte); }
};

// `gain` turns a weight into an integer.
void pack_header(const CodedRow& row, const Packing& packing, int64_t span, int64_t groups, float gain, uint32_t* out) {
  const Grouping grouping = packing.grouping;
  const int64_t first = span * (kCodeSpan / grouping.size);
  const float *scales = row.scales + first, *offsets = row.offsets + first;
  const float reach_gain = gain * (1 << (code_bits(packing.format) - 1));
  auto each_pair = [&](const auto& use) {
    if (grouping.offsets)
      for (int64_t g = 0; g < groups; ++g) use(g, scales[g], offsets[g]);
    else
      for (int64_t g = 0; g < groups; g += 2) use(g / 2, scales[g], g + 1 < groups ? scales[g + 1] : 0);
  };
  if (!grouping.units) {
    const float high_gain = grouping.offsets ? gain : reach_gain;
    return each_pair([&](int64_t i, float low, float high) { out[i] = pair_of(low * reach_gain, high * high_gain); });
  }
  const float* units = row.units + span * (1 + grouping.offsets);
  const Multiples lows(scales, groups, units[0], reach_gain);
  const Multiples highs = grouping.offsets ? Multiples(offsets, groups, units[1], gain) : lows;
  out[0] = pair_of(lows.factor, highs.factor);
  each_pair([&](int64_t i, float low, float high) {
    const uint32_t bytes = lows.byte(low) | highs.byte(high) << 16;
    out[1 + i / 2] = i % 2 ? out[1 + i / 2] | bytes << 8 : bytes;
  });
}

}  // namespace

float pack_codes(const CodedRow& row, const Packing& packing, float* spare, uint32_t* out) {
  const int64_t count = packing.padded, size = packing.grouping.size;
  const float middle = 1 << (code_bits(packing.format) - 1);
  float largest_number = 0;
  for (int64_t first = 0, g = 0; first < count; first += size, ++g) {
    const float scale = row.scales[g], offset = packing.grouping.offsets ? row.offsets[g] : -middle * scale;
    largest_number = std::max({largest_number, std::abs(scale) * middle, std::abs(offset)});
    for (int64_t i = first; i < std::min(count, first + size); i += kLanes)
      store(spare + i, load(row.codes + i) * scale + offset);
  }
  const Extent extent = extent_of(spare, count);
  const float top = std::min({largest_weight(packing.format) - kLargestError,
                              (kLongestRow - kLargestError * std::sqrt(float(count))) / extent.length,
                              kLargestNumber * (extent.peak / std::max(largest_number, extent.peak))});
  const float gain = top / extent.peak;
  with_format(packing.format, [&](auto format) {
    if constexpr (constexpr int kBits = code_bits(format()))
      for (int64_t first = 0; first < count; first += kCodeSpan) {
        const int64_t inputs = std::min(kCodeSpan, count - first);
        pack_header(row, packing, first / kCodeSpan, ceil_div(inputs, size), gain, out);
        out += packing.grouping.header_lines(inputs);
        for (int64_t i = first; i < first + inputs; i += kStrip, out += kBits) pack_strip<kBits>(row.codes + i, out);
      }
  });
  return extent.scale_for(top);
}

}  // namespace MIRADA_ISA
