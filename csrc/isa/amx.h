// AVX-512 with Intel's tile unit. Its eight registers each hold 16 rows of 64 bytes.
#pragma once

#include "isa/avx512.h"

#define MIRADA_HAS_AMX

namespace MIRADA_ISA {

// GCC's intrinsics take no constants for registers, and do not tell it which memory they read.

MIRADA_INLINE void configure_tiles(const void* config) { asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory"); }
MIRADA_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Register>
MIRADA_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Register));
}

template <int Register>
MIRADA_INLINE void load_tile(const int32_t* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Register) : "memory");
}

template <int Register>
MIRADA_INLINE void store_tile(int32_t* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Register) : "memory");
}

// Sums[row][column] += the products of the four bytes of Left[row][step] and of Right[step][column], over 16 steps.
template <int Sums, int Left, bool LeftSigned, int Right, bool RightSigned>
MIRADA_INLINE void multiply_tiles() {
  if constexpr (LeftSigned && RightSigned)
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  else if constexpr (LeftSigned)
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  else if constexpr (RightSigned)
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  else
    asm volatile("tdpbuud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace MIRADA_ISA
