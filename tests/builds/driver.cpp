// Runs the products and attention without Python, for an emulator. Each line is a name, the error relative to plain
// loops in double precision, and whether the last row has the same bits when it is computed alone.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "kernels.h"

using namespace MIRADA_ISA;
using Floats = std::vector<float>;

Floats noise(int64_t count) {
  static std::mt19937 generator;
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

void report(const char* name, const Floats& got, const std::vector<double>& exact, const Floats& alone) {
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) error += std::pow(got[i] - exact[i], 2), size += exact[i] * exact[i];
  std::printf("%s %g %d\n", name, std::sqrt(error / size), std::equal(alone.rbegin(), alone.rend(), got.rbegin()));
}

void try_product(Pool& pool, const char* name, Format format) {
  const int64_t rows = 29, outputs = 45, inputs = 203;
  const Grouping grouping = code_bits(format) ? Grouping{32, false, true} : Grouping{};
  const Packing packing(format, format >= Format::int8, grouping, inputs);
  const Floats x = noise(rows * inputs), weights = noise(outputs * inputs), bias = noise(64);
  Floats scales(64), got(rows * outputs), alone(outputs);
  std::vector<int32_t> words(64 * packing.lines);
  const Matrix matrix{packing, words.data(), scales.data(), bias.data(), 1, outputs};
  pack<float>(pool, {weights.data(), outputs, inputs, inputs}, matrix, 0, 0);
  auto multiply = [&](int64_t first, Floats& out) {
    linear(pool, {&x[first * inputs], rows - first, inputs, inputs}, {}, matrix, {Activation::none},
           {out.data(), rows - first, outputs, outputs});
  };
  multiply(0, got), multiply(rows - 1, alone);
  std::vector<double> exact(got.size());
  for (int64_t i = 0; i < rows * outputs; ++i) {
    exact[i] = bias[i % outputs];
    for (int64_t k = 0; k < inputs; ++k)
      exact[i] += double(x[i / outputs * inputs + k]) * weights[i % outputs * inputs + k];
  }
  report(name, got, exact, alone);
}

void try_attention(Pool& pool, const char* name, bool integer) {
  const int32_t rows = 300, dim = 22, pages = 19;
  Floats queries = noise(rows * dim), keys = noise(rows * dim), values = noise(rows * dim), got(rows * dim), alone(dim);
  std::vector<int32_t> memory(pages * Cache::lines(dim, integer) * kPage), counting(rows);
  for (int i = 0; i < rows; ++i) counting[i] = i;
  const Cache cache{memory.data(), pages, 1, dim, integer};
  store_kv(pool, {keys.data(), rows, 1, dim, dim}, {values.data(), rows, 1, dim, dim}, counting.data(), cache);
  auto attend = [&](int32_t first, Floats& out) {
    const int32_t starts[] = {0, rows - first};
    paged_attention(pool, {&queries[first * dim], rows - first, 1, dim, dim}, cache,
                    {starts, &rows, {counting.data(), 1, pages, pages}, kPage, true}, 0.25f, 0,
                    {out.data(), rows - first, 1, dim, dim});
  };
  attend(0, got), attend(rows - 1, alone);
  std::vector<double> exact(got.size());
  for (int row = 0; row < rows; ++row) {
    double total = 0;
    for (int key = 0; key <= row; ++key) {
      double score = 0;
      for (int d = 0; d < dim; ++d) score += 0.25 * queries[row * dim + d] * keys[key * dim + d];
      total += std::exp(score);
      for (int d = 0; d < dim; ++d) exact[row * dim + d] += std::exp(score) * values[key * dim + d];
    }
    for (int d = 0; d < dim; ++d) exact[row * dim + d] /= total;
  }
  report(name, got, exact, alone);
}

int main() {
  Pool pool(3);
  const char* names[] = {"float32", "int16", "int12", "int8", "int4", "int5", "int6", "codes8", "bytes"};
  for (int format = 0; format < 9; ++format) try_product(pool, names[format], Format(format));
  try_attention(pool, "float32-attention", false);
  try_attention(pool, "int16-attention", true);
}
