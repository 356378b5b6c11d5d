// The low-rank updates that adapters make to a product. Each row takes those of its own slot.
#pragma once

#include <optional>

#include "kernels.h"

namespace MIRADA_ISA {

constexpr int64_t kMostRank = 512;
constexpr int64_t kUpdatePanel = 16;  // outputs that are stored together, on every instruction set
constexpr int64_t kUpdateStep = 8;    // inputs that are stored together

// A product's outputs come in parts, such as queries, keys and values, and each slot has an update for each part.
//
// An update is one run of words, so that it is read as one stream: a scale for each rank, the matrix down to the rank,
// the matrix up from it, and then, if it is affine, a gain and an offset for each output. Everything is padded with
// zeros to whole panels and steps. A matrix is [panels, steps, lines, kUpdatePanel]. As floats, a step has a line for
// each input. As integers it has three lines, with two inputs in the 16-bit halves of each word, the first in the low
// one. The last two inputs are made of those halves' lowest 4 bits, so a weight has 12 bits in all.
struct LowRanks {
  Rows<const int32_t> words;    // [slots * parts, room]
  Rows<const int32_t> headers;  // [slots * parts, 2]: the rank, which may be 0, and whether it is affine
  const int32_t* bounds;        // [parts + 1]: the first output of each part
  int64_t parts;
  bool integer;
};

// y = y * gain + offset + x down up. `slots` has one entry for each row, or one for all; a negative one means none.
// With a matrix, y is first made the product of x with it, which is faster than a call of `linear` before this one.
void add_low_rank(Pool& pool, Rows<const float> x, const std::optional<Matrix>& matrix, LowRanks updates,
                  Rows<const int32_t> slots, Rows<float> y);

}  // namespace MIRADA_ISA
