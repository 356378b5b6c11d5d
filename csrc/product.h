// Matrix products, in float32 or in 16-bit integers.
//
// For integers, each row of either side is scaled to a Euclidean length just under 2^15.5. By the
// Cauchy-Schwarz inequality no sum of products can then leave 32 bits, whatever the values, so sums are
// exact and need no splitting. The rounding error follows a row's length, not its largest value, so an
// outlier costs no more than it would after a rotation.
#pragma once

#include <algorithm>
#include <cmath>

#include "functions.h"
#include "tile.h"

namespace MIRADA_ISA {

constexpr int64_t kBlockRows = 16 * kTileRows;  // rows that share one pass over a panel of weights

// Writes x as integers, zero-padded to whole vectors, and returns the scale that gives x back.
template <class T>
float quantise(const T* x, int64_t count, int16_t* out) {
  Vec peaks{};
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(peaks, abs(load(x + i, count - i)));
  const float peak = std::max(max_of(peaks), 1e-30f), shrink = 1.f / peak;
  Vec squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = load(x + i, count - i) * shrink;  // so that squaring cannot overflow
    squares = multiply_add(v, v, squares);
  }
  // Rounding lengthens a row by at most sqrt(count) / 2; the rest of the gap to 46,340 covers float error.
  const float longest = 46200.f - 0.5f * std::sqrt(float(count)), length = std::sqrt(sum_of(squares));
  const float top = std::min(32760.f, longest / length), factor = top * shrink;
  for (int64_t i = 0; i < count; i += kLanes) store(out + i, load(x + i, count - i) * factor);
  return std::isnan(length) ? length : peak / top;
}

// The left side of a product, in words.
template <class Word>
struct Operand {
  Rows<const Word> rows;
  const float* scales;  // null for floats
};

template <int Height, class Word>
__attribute__((noinline)) void multiply(const Word* x, int64_t stride, const Word* panel, int64_t depth,
                                        const char* ahead, int64_t step, float* out) {
  Tile<Height, decltype(load(panel))> tile;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    __builtin_prefetch(ahead + k * step);
    tile.add(x + k, stride, panel + k * kPanel);
  }
  tile.save(out, kPanel);
}

template <class Word>
struct Product {
  Operand<Word> x;
  const Matrix& matrix;
  Activation activation;
  bool accumulate;
  Rows<float> out;

  // Rows [first, first + count) times one panel of one part, scaled and with its bias, into sums[count][16].
  void project(int64_t first, int64_t count, int64_t part, int64_t panel, float* sums) const {
    const int64_t depth = matrix.depth(), index = part * matrix.panels() + panel;
    const Word* words = static_cast<const Word*>(matrix.words) + index * depth * kPanel;
    // The tiles share the job of fetching the next panel, so memory is busy for as long as they compute.
    // A lone tile waits on memory anyway, and does best with a short lead.
    const int64_t tiles = ceil_div(count, kTileRows), step = ceil_div(sizeof(Word) * kPanel, tiles);
    const char* ahead = reinterpret_cast<const char*>(words + (tiles == 1 ? 8 : depth) * kPanel);
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t height = ceil_div(count - row, tiles - tile);
      with_height(height, [&](auto rows) {
        multiply<rows()>(x.rows[first + row], x.rows.stride, words, depth, ahead + tile * depth * step, step,
                         sums + row * kPanel);
      });
      row += height;
    }
    for (int column = 0; column < kPanel; column += kLanes) {
      const Vec scale = load(matrix.scales + index * kPanel + column),
                bias = load(matrix.bias + index * kPanel + column);
      for (int64_t row = 0; row < count; ++row) {
        float* at = sums + row * kPanel + column;
        store(at, multiply_add(load(at) * scale, splat(x.scales ? x.scales[first + row] : 1.f), bias));
      }
    }
  }

  // At most kBlockRows rows times one panel.
  void run(int64_t first, int64_t count, int64_t panel) const {
    alignas(64) float sums[2][kBlockRows * kPanel];
    const int64_t columns = matrix.outputs - panel * kPanel;
    for (int64_t row = 0; row < count; ++row) __builtin_prefetch(out[first + row] + panel * kPanel, 1);
    for (int64_t part = 0; part < matrix.parts; ++part) project(first, count, part, panel, sums[part]);
    for (int64_t row = 0; row < count; ++row)
      for (int column = 0; column < kPanel; column += kLanes) {
        float* to = out[first + row] + panel * kPanel + column;
        Vec v = activate(activation, load(sums[0] + row * kPanel + column));
        if (matrix.parts == 2) v *= load(sums[1] + row * kPanel + column);
        if (accumulate) v += load(to, columns - column);
        store(to, v, columns - column);
      }
  }
};

// The rows of x as a product takes them. Integers live in the pool's `operands` until the next call.
template <class Word>
Operand<Word> operand_of(Pool& pool, Rows<const float> x);

template <>
inline Operand<float> operand_of(Pool&, Rows<const float> x) {
  return {x, nullptr};
}

template <>
inline Operand<int32_t> operand_of(Pool& pool, Rows<const float> x) {
  const int64_t stride = (ceil_div(x.width, 32) | 1) * 16;  // an odd number of cache lines, to spread over the sets
  int32_t* words = pool.operands.take<int32_t>(x.count * (stride + 1));
  float* scales = reinterpret_cast<float*>(words + x.count * stride);
  pool.run(x.count, row_grain(x.width), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      scales[row] = quantise(x[row], x.width, reinterpret_cast<int16_t*>(words + row * stride));
  });
  return {{words, x.count, stride, stride}, scales};
}

inline int64_t panel_grain(const Matrix& matrix) { return 1 + 1024 / matrix.depth(); }

}  // namespace MIRADA_ISA
