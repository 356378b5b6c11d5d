// Packing a matrix, reading its rows back, and multiplying by it.
#include "product.h"

namespace MIRADA_ISA {
namespace {

// The first word of an output; its next ones are 16 words apart.
int32_t* column_of(const Matrix& matrix, int64_t output) {
  return static_cast<int32_t*>(matrix.words) + output / kPanel * matrix.depth() * kPanel + output % kPanel;
}

template <class Word>
void multiply_all(Pool& pool, Rows<const float> x, const Matrix& matrix, Activation activation, bool accumulate,
                  Rows<float> out) {
  const Product<Word> product{operand_of<Word>(pool, x), matrix, activation, accumulate, out};
  const int64_t rows = x.count, panels = matrix.panels();
  const int64_t block = round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows);
  pool.run(ceil_div(rows, block) * panels, panel_grain(matrix), [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end && !pool.skipping; ++task) {
      const int64_t first = task / panels * block;
      product.run(first, std::min(block, rows - first), task % panels);
    }
  });
}

}  // namespace

template <class T>
void pack(Pool& pool, Rows<const T> source, const Matrix& matrix, int64_t part, int64_t first) {
  const int64_t padded = round_up(source.width, kPanel), depth = matrix.depth();
  float* buffers = pool.work.take<float>(pool.threads() * padded);
  first += part * matrix.panels() * kPanel;
  pool.run(source.count, 2 * kPanel, [&](int64_t begin, int64_t end, int thread) {
    float* words = buffers + thread * padded;
    for (int64_t row = begin; row < end; ++row) {
      float scale = 1.f;
      if (matrix.integer)
        scale = quantise(source[row], source.width, reinterpret_cast<int16_t*>(words));
      else
        for (int64_t i = 0; i < source.width; i += kLanes) store(words + i, load(source[row] + i, source.width - i));
      matrix.scales[first + row] = scale;
      int32_t* column = column_of(matrix, first + row);
      for (int64_t k = 0; k < depth; ++k) write(column + k * kPanel, read<int32_t>(words + k));
    }
  });
}

template void pack(Pool&, Rows<const float>, const Matrix&, int64_t, int64_t);
template void pack(Pool&, Rows<const Half>, const Matrix&, int64_t, int64_t);
template void pack(Pool&, Rows<const BFloat>, const Matrix&, int64_t, int64_t);

void embed(Pool& pool, const Matrix& table, const int32_t* ids, Rows<float> out) {
  for (int64_t row = 0; row < out.count; ++row)
    require(ids[row] >= 0 && ids[row] < table.outputs, "embed: id outside the table");
  pool.run(out.count, row_grain(out.width), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const int32_t* column = column_of(table, ids[row]);
      for (int64_t i = 0; i < out.width; ++i)
        out[row][i] = table.integer
                          ? read<int16_t>(reinterpret_cast<const char*>(column + i / 2 * kPanel) + i % 2 * 2) *
                                table.scales[ids[row]]
                          : read<float>(column + i * kPanel);
    }
  });
}

void linear(Pool& pool, Rows<const float> x, const Matrix& matrix, Activation activation, bool accumulate,
            Rows<float> out) {
  if (x.count == 0) return;
  (matrix.integer ? multiply_all<int32_t> : multiply_all<float>)(pool, x, matrix, activation, accumulate, out);
}

}  // namespace MIRADA_ISA
