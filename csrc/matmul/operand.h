// The left side of a product: rows of activations, as the words that a matrix's format is multiplied with.
#pragma once

#include "kernels.h"

namespace MIRADA_ISA {

// A chunk of one row. Those of neighbouring rows lie side by side, so a product reads them as one stream.
struct alignas(64) Chunk {
  int32_t words[kChunk];
  float scales[4 * kChunk / kByteGroup];  // of each group of bytes
  int32_t starts[4 * kChunk / kByteRun];  // what each run's sum begins with, to cancel the weights' offset
  int32_t term, peak;                     // for Winograd's inner product

  // A chunk for codes is shorter than the others. For 4-bit ones, the sums of its strips' values follow it.
  static constexpr int64_t kStripSums = kCodeSpan / 2;
  static_assert(kStripSums + kCodeSpan / kStrip <= kChunk);
};

constexpr int64_t kChunkStride = sizeof(Chunk) / sizeof(int32_t);

#ifdef MIRADA_HAS_AMX
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif
constexpr int64_t kAmxRows = 16;  // and columns and steps, in a register of Intel's tile unit

// Whether the tile unit multiplies so many rows.
constexpr bool uses_amx(Format format, int64_t rows) {
  return kHasAmx && format != Format::float32 && rows > kTileRows;
}

// Two vectors of 16-bit integers, `gap` words apart, become one of their low bytes and one of their high bytes.
MIRADA_INLINE void split_bytes(const int32_t* from, int32_t* to, int64_t gap) {
  const PairBitsVec a = read<PairBitsVec>(from), b = read<PairBitsVec>(from + gap);
  write(to, (a & 0xff) | b << 8);
  write(to + gap, a >> 8 | (b & 0xff00));
}

// It lives in the pool's `operands` until the next one is made.
struct Operand {
  const Chunk* chunks;
  const Chunk* split;  // 16-bit words again, for the tile unit: of each 32 steps the low bytes, then the high ones
  int64_t rows, chunk;
  const float* scales;  // of each row

  int64_t index_of(int64_t row, int64_t step) const { return uint32_t(step) / uint32_t(chunk) * rows + row; }
};

// Of x, clamped to `range`. Each row is prepared for its own `columns`; with a stride of 0, one serves all rows.
Operand operand_of(Pool& pool, Rows<const float> x, const Packing& packing, Rows<const Columns> columns,
                   Range range = {});

}  // namespace MIRADA_ISA
