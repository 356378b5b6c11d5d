// The vector types, for the kLanes that an instruction set has declared.
#pragma once

#include <cstdint>
#include <cstring>

#define MIRADA_INLINED __attribute__((always_inline))
#define MIRADA_INLINE inline MIRADA_INLINED

namespace MIRADA_ISA {

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using PairVec = int16_t __attribute__((vector_size(4 * kLanes)));  // two integers in each lane
using PairBitsVec = uint16_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = int16_t __attribute__((vector_size(2 * kLanes)));
using HalfVec = uint16_t __attribute__((vector_size(2 * kLanes)));
using ByteVec = uint8_t __attribute__((vector_size(2 * kLanes)));
using NarrowVec = uint8_t __attribute__((vector_size(kLanes)));

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

template <class V>
MIRADA_INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
MIRADA_INLINE void write(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Bytes 1 and 3, or 0 and 2, of each lane, as two 16-bit integers.
MIRADA_INLINE IntVec high_bytes(IntVec v) { return IntVec(PairVec(v) >> 8); }
MIRADA_INLINE IntVec low_bytes(IntVec v) { return high_bytes(IntVec(PairBitsVec(v) << 8)); }

}  // namespace MIRADA_ISA
