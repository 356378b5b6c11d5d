// The inner loops of a product on Intel's tile unit, which takes over where there are more rows than a vector tile has.
//
// The unit multiplies only bytes, so 16-bit integers go through it as four products of their low and high bytes. Those
// sums are exact, and bytes are scaled in the same order as in multiply.h, so a row has the same bits on either unit.
#pragma once

#include "matmul/multiply.h"

namespace MIRADA_ISA {

static_assert(kPanel == 2 * kAmxRows && kByteOffset == 128 && kChunk % (2 * kAmxRows) == 0);

// While one exists, this thread's tile registers are all 16 rows of 64 bytes.
class TileUnit {
 public:
  TileUnit() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kConfig{};
    configure_tiles(&kConfig);
  }
  ~TileUnit() { release_tiles(); }
  TileUnit(const TileUnit&) = delete;
};

// Registers 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
using FourTiles = int32_t[2 * kAmxRows][kPanel];

MIRADA_INLINE void zero_sums() {
  zero_tile<0>();
  zero_tile<1>();
  zero_tile<2>();
  zero_tile<3>();
}

MIRADA_INLINE void store_sums(FourTiles& to) {
  store_tile<0>(to[0], kPanel);
  store_tile<1>(to[0] + kAmxRows, kPanel);
  store_tile<2>(to[kAmxRows], kPanel);
  store_tile<3>(to[kAmxRows] + kAmxRows, kPanel);
}

// At most 32 rows. A group is scaled while the unit works on the next.
inline void multiply_bytes_on_amx(const Chunk* x, int64_t rows, const Piece& piece, Lookahead& ahead, int32_t* sums) {
  constexpr int64_t kGroup = kByteGroup / 4;
  alignas(64) FourTiles exact;
  auto scales_of = [&](int64_t group) { return piece.begin + group * (1 + kGroup) * kPanel; };
  auto add_scaled = [&](int64_t group) {
    for (int column = 0; column < kPanel; column += kLanes) {
      const Vec own = read<Vec>(scales_of(group) + column);
      for (int64_t row = 0; row < rows; ++row) {
        int32_t* to = sums + row * kPanel + column;
        const Vec sum = to_float(load(exact[row] + column) + x[row].starts[group]);
        const Vec before = piece.continues() || group ? read<Vec>(to) : Vec{};
        write(to, multiply_add(sum * own, splat(x[row].scales[group]), before));
      }
    }
  };
  const int64_t groups = ceil_div(piece.depth, kGroup);
  for (int64_t group = 0; group < groups; ++group) {
    zero_sums();
    const int32_t* line = scales_of(group) + kPanel;
    for (int64_t k = group * kGroup; k < std::min(piece.depth, (group + 1) * kGroup); k += kAmxRows) {
      load_tile<4>(x->words + k, kChunkStride);
      load_tile<6>(line, kPanel);
      multiply_tiles<0, 4, true, 6, false>();
      load_tile<7>(line + kAmxRows, kPanel);
      multiply_tiles<1, 4, true, 7, false>();
      if (rows > kAmxRows) {
        load_tile<5>(x[kAmxRows].words + k, kChunkStride);
        multiply_tiles<2, 5, true, 6, false>();
        multiply_tiles<3, 5, true, 7, false>();
      }
      line += kAmxRows * kPanel;
      ahead();
      ahead();
    }
    if (group) add_scaled(group - 1);
    store_sums(exact);
  }
  add_scaled(groups - 1);
}

// Writes a piece as the unit takes it: each 32 int16 lines become 16 lines of low bytes and 16 of high ones.
template <Format F>
void split_piece(const Piece& piece, int32_t* lines) {
  widen<F>(piece, lines);
  const int64_t padded = round_up(piece.depth, 2 * kAmxRows), half = kAmxRows * kPanel;
  std::fill(lines + piece.depth * kPanel, lines + padded * kPanel, 0);
  for (int32_t* block = lines; block < lines + padded * kPanel; block += 2 * half)
    for (int64_t i = 0; i < half; i += kLanes) split_bytes(block + i, block + i, half);
}

// At most 16 rows of `Operand::split`, times the lines that `split_piece` wrote.
inline void multiply_split_on_amx(const Chunk* x, int64_t rows, const Piece& piece, const int32_t* lines,
                                  Lookahead& ahead, int32_t* sums) {
  alignas(64) FourTiles parts;
  for (int column = 0; column < kPanel; column += kAmxRows) {
    zero_sums();
    for (int64_t k = 0; k < piece.depth; k += 2 * kAmxRows) {
      load_tile<4>(x->words + k, kChunkStride);
      load_tile<6>(lines + k * kPanel + column, kPanel);
      multiply_tiles<0, 4, false, 6, false>();
      load_tile<7>(lines + (k + kAmxRows) * kPanel + column, kPanel);
      multiply_tiles<1, 4, false, 7, true>();
      load_tile<5>(x->words + k + kAmxRows, kChunkStride);
      multiply_tiles<2, 5, true, 6, false>();
      multiply_tiles<3, 5, true, 7, true>();
      ahead();
      ahead();
    }
    store_sums(parts);
    for (int64_t row = 0; row < rows; ++row) {
      auto part = [&](int left, int right) { return read<BitsVec>(parts[left * kAmxRows + row] + right * kAmxRows); };
      int32_t* to = sums + row * kPanel + column;
      const BitsVec before = piece.continues() ? read<BitsVec>(to) : BitsVec{};
      write(to, before + part(0, 0) + ((part(0, 1) + part(1, 0)) << 8) + (part(1, 1) << 16));
    }
  }
}

}  // namespace MIRADA_ISA
