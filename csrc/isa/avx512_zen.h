// AVX-512 on AMD's chips, which have four vector pipes that add and two that multiply.
#pragma once

#define MIRADA_WINOGRAD true

#include "avx512.h"
