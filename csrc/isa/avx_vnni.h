// AVX2 with the dot products of AVX-VNNI, as in Intel's chips for laptops and desktops.
#pragma once

#define MIRADA_HAS_VNNI

#include "isa/avx2.h"

namespace MIRADA_ISA {

MIRADA_INLINE IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

constexpr int kByteOffset = 128;
constexpr bool kByteSumsAreHalves = false;
constexpr bool kHasByteDot = true;
MIRADA_INLINE IntVec add_byte_products(IntVec a, IntVec b, IntVec sum) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

}  // namespace MIRADA_ISA
