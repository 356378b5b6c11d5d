// Stands in for csrc/isa/amx.h: the tile instructions as plain loops, after the pseudocode in Intel's manual. Where
// the chip would fault, this aborts.
#pragma once

#include <cstdlib>

#include "isa/avx512.h"

#define MIRADA_HAS_AMX

namespace MIRADA_ISA {

struct TileState {
  bool configured = false;
  uint8_t bytes[8][16][64];
};

inline thread_local TileState tile_state;

inline auto& tile_bytes(int index) {
  if (!tile_state.configured) std::abort();
  return tile_state.bytes[index];
}

// Only the layout with eight whole registers is modelled.
inline void configure_tiles(const void* config) {
  uint8_t expected[64] = {1};
  for (int index = 0; index < 8; ++index) {
    expected[16 + 2 * index] = 64;
    expected[48 + index] = 16;
  }
  if (std::memcmp(config, expected, 64)) std::abort();
  tile_state = {true, {}};
}

inline void release_tiles() { tile_state.configured = false; }

template <int Register>
void zero_tile() {
  std::memset(tile_bytes(Register), 0, 16 * 64);
}

template <int Register>
void load_tile(const int32_t* from, int64_t stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(tile_bytes(Register)[row], from + row * stride, 64);
}

template <int Register>
void store_tile(int32_t* to, int64_t stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(to + row * stride, tile_bytes(Register)[row], 64);
}

template <int Sums, int Left, bool LeftSigned, int Right, bool RightSigned>
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void multiply_tiles() {
  static_assert(Sums != Left && Sums != Right && Left != Right);
  auto &sums = tile_bytes(Sums), &left = tile_bytes(Left), &right = tile_bytes(Right);
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < 16; ++column) {
      uint32_t sum = read<uint32_t>(sums[row] + 4 * column);
      for (int step = 0; step < 16; ++step)
        for (int i = 0; i < 4; ++i) {
          const uint8_t a = left[row][4 * step + i], b = right[step][4 * column + i];
          sum += (LeftSigned ? int8_t(a) : int(a)) * (RightSigned ? int8_t(b) : int(b));
        }
      write(sums[row] + 4 * column, sum);
    }
}

}  // namespace MIRADA_ISA
