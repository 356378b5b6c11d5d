#include "matmul/operand.h"

#include "matmul/formats.h"
#include "simd/functions.h"
#include "simd/quantise.h"
#include "simd/winograd.h"

namespace MIRADA_ISA {
namespace {

MIRADA_INLINE void sum_strips(Chunk& chunk, int64_t steps) {
  for (int64_t first = 0; first < steps; first += kStripSteps) {
    IntVec sums{};
    for (int k = 0; k < kStripSteps; k += kLanes)
      sums = multiply_add(load(chunk.words + first + k), IntVec{} + 0x10001, sums);
    chunk.words[Chunk::kStripSums + first / kStripSteps] = sum_of(BitsVec(sums));
  }
}

// Each of these fills one row's chunks, which are `stride` apart, and returns the row's scale.

float as_floats(const float* x, int64_t count, int64_t depth, Chunk* chunk, int64_t stride) {
  for (int64_t first = 0; first < depth; first += kChunk, chunk += stride)
    for (int64_t k = first; k < std::min(depth, first + kChunk); k += kLanes)
      write(chunk->words + k - first, load(x + k, count - k));
  return 1;
}

float as_int16(const float* x, int64_t count, const Packing& packing, Chunk* chunk, int64_t stride) {
  // Where the weights are small, a little room is left for them, so that Winograd's sums always fit.
  const Rounding rounding(x, count, kLargestInt16 - largest_weight(packing.format));
  for (int64_t first = 0; first < packing.depth; first += packing.chunk, chunk += stride) {
    IntVec terms{};
    Peak peak;
    const int64_t steps = std::min(packing.chunk, packing.depth - first);
    for (int64_t k = first; k < first + steps; k += kLanes) {
      const IntVec words = rounding.words(x + 2 * k, count - 2 * k);
      write(chunk->words + k - first, words);
      if constexpr (kWinograd) {
        terms = add_row_terms(words, terms);
        peak.add(words);
      }
    }
    if constexpr (kWinograd) {
      chunk->term = sum_of(BitsVec(terms));
      chunk->peak = peak.get();
    }
    if (packing.format == Format::codes4) sum_strips(*chunk, steps);
  }
  return rounding.scale;
}

// Minus the products of a run of bytes with the weights' offset, in the form that the sums have.
MIRADA_INLINE int32_t start_of(const int32_t* words, int64_t steps) {
  if constexpr (kByteOffset == 0) return 0;
  IntVec sums{};
  for (int64_t k = 0; k < steps; k += kLanes)
    sums = add_byte_products(IntVec(BitsVec{} + 0x01010101u * kByteOffset), load(words + k), sums);
  if constexpr (!kByteSumsAreHalves) return -sum_of(BitsVec(sums));
  return uint16_t(-sum_of(BitsVec(sums))) | -sum_of(BitsVec(sums) >> 16) << 16;
}

float as_bytes(const float* x, int64_t depth, Chunk* chunk, int64_t stride) {
  constexpr int64_t kGroup = kByteGroup / 4, kRun = kByteRun / 4;
  for (int64_t first = 0; first < depth; first += kChunk, chunk += stride) {
    const int64_t steps = std::min(kChunk, depth - first);
    for (int64_t k = 0; k < steps; k += kGroup)
      chunk->scales[k / kGroup] = quantise(x + 4 * (first + k), 4 * std::min(kGroup, steps - k), 0,
                                           reinterpret_cast<uint8_t*>(chunk->words + k));
    for (int64_t k = 0; k < steps; k += kRun)
      chunk->starts[k / kRun] = start_of(chunk->words + k, std::min(kRun, steps - k));
  }
  return 1;
}

void split_row(const Chunk* chunk, const Packing& packing, Chunk* to, int64_t stride) {
  for (int64_t first = 0; first < packing.depth; first += packing.chunk, chunk += stride, to += stride)
    for (int64_t k = 0; k < std::min(packing.chunk, packing.depth - first); k += 2 * kAmxRows)
      split_bytes(chunk->words + k, to->words + k, kAmxRows);
}

}  // namespace

Operand operand_of(Pool& pool, Rows<const float> x, const Packing& packing, Rows<const Columns> columns, Range range) {
  const int64_t count = ceil_div(packing.depth, packing.chunk) * x.count;
  const int64_t room = 2 * round_up(packing.padded, kRotated);
  const bool splits = uses_amx(packing.format, x.count) && packing.format != Format::bytes;
  const int64_t all = (splits ? 2 : 1) * count + (kHasAmx ? kAmxRows : 0);  // the unit reads past the last row
  float* buffers = pool.operands.take<float>(pool.threads() * room + all * kChunkStride + x.count);
  Chunk* chunks = reinterpret_cast<Chunk*>(buffers + pool.threads() * room);
  float* scales = reinterpret_cast<float*>(chunks + all);
  pool.run(x.count, row_grain(x.width), [&](int64_t begin, int64_t end, int thread) {
    float *rotated = buffers + thread * room, *changed = rotated + room / 2;
    for (int64_t row = begin; row < end; ++row) {
      const float* values = x[row];
      const auto [order, gains] = *columns[row];
      if (order) {
        for (int64_t i = 0; i < x.width; ++i) changed[i] = values[order[i]];
        values = changed;
      }
      if (range.clamps()) {
        for (int64_t i = 0; i < x.width; i += kLanes) store(changed + i, clamp(load(values + i, x.width - i), range));
        values = changed;
      }
      if (gains) {
        for (int64_t i = 0; i < x.width; i += kLanes)
          store(changed + i, load(values + i, x.width - i) * load(gains + i, x.width - i));
        values = changed;
      }
      if (packing.rotated) {
        rotate_blocks(values, x.width, packing.padded, rotated);
        values = rotated;
      }
      const int64_t width = packing.rotated ? packing.padded : x.width;
      if (packing.format == Format::float32)
        scales[row] = as_floats(values, width, packing.depth, chunks + row, x.count);
      else if (packing.format == Format::bytes)
        scales[row] = as_bytes(values, packing.depth, chunks + row, x.count);
      else
        scales[row] = as_int16(values, width, packing, chunks + row, x.count);
      if (splits) split_row(chunks + row, packing, chunks + count + row, x.count);
    }
  });
  return {chunks, splits ? chunks + count : nullptr, x.count, packing.chunk, scales};
}

}  // namespace MIRADA_ISA
