// AVX-512 on AMD's chips.
#pragma once

#define MIRADA_ZEN

namespace MIRADA_ISA {
constexpr int kWeightLocality = 0;  // the weights then push less of the host's code and data out of the caches
constexpr bool kWinograd = true;    // four vector pipes add, and two of them multiply
}  // namespace MIRADA_ISA

#include "isa/avx512.h"
