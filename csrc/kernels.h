// The kernels, on raw buffers. bindings.cpp checks shapes; a kernel checks the indices that it reads
// from a buffer, since those change between replays.
#pragma once

#include <stdexcept>

#include "pool.h"
#include "simd.h"

namespace MIRADA_ISA {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Rows that are contiguous inside and `stride` elements apart.
template <class T>
struct Rows {
  T* data;
  int64_t count, width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};

// [rows, heads, dim], with the heads of a row side by side.
struct Heads {
  float* data;
  int64_t rows, heads, dim, stride;
  float* at(int64_t row, int64_t head) const { return data + row * stride + head * dim; }
};

// The rows of `width` values that make a task worth handing to another thread.
inline int64_t row_grain(int64_t width) { return 1 + 8192 / (width + 1); }

// ---- linear.cpp

enum class Activation { none, silu, gelu, gelu_tanh, quick_gelu };

// A weight matrix in panels of 16 outputs: [parts, panels, depth, 16] words. A word is one float or, if
// `integer`, two 16-bit integers for neighbouring inputs. Two parts are a gate and the matrix that it gates.
struct Matrix {
  void* words;
  float* scales;      // [parts, panels * 16]
  const float* bias;  // [parts, panels * 16]
  int64_t parts, outputs, inputs;
  bool integer;
  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int64_t depth() const { return integer ? ceil_div(inputs, 2) : inputs; }
};

// Writes `source` as the outputs of one part, from output `first` on.
template <class T>
void pack(Pool& pool, Rows<const T> source, const Matrix& matrix, int64_t part, int64_t first);
void embed(Pool& pool, const Matrix& table, const int32_t* ids, Rows<float> out);
// out = activation(x W + bias), times the second part's product if there is one; added to out if `accumulate`.
void linear(Pool& pool, Rows<const float> x, const Matrix& matrix, Activation activation, bool accumulate,
            Rows<float> out);

// ---- experts.cpp

// Each expert is a gated matrix and the matrix after it; all experts have the same sizes.
struct Experts {
  const Matrix *up, *down;
  int64_t count;
};

// The largest logits of each row, the first among equals, with their softmax over the row or, if `renormalise`, over
// themselves.
void route(Pool& pool, Rows<const float> logits, bool renormalise, Rows<int32_t> chosen, Rows<float> weights);
// Adds to each row of `out` the weighted outputs of its chosen experts.
void experts(Pool& pool, Rows<const float> x, Experts experts, Activation activation, Rows<const int32_t> chosen,
             Rows<const float> weights, Rows<float> out);

// ---- norm.cpp

// Normalises each head. With a bias it is a layer norm; without, the mean is left in.
void norm(Pool& pool, Heads x, const float* weight, const float* bias, float eps, Heads out);

// ---- rotary.cpp

// A row of `table` is the cosines, then the sines, of positions[axes[i]][row] * frequencies[i].
void rotary_table(Pool& pool, Rows<const float> positions, const float* frequencies, const int32_t* axes,
                  Rows<float> table);
void rotate(Pool& pool, Heads x, Rows<const float> table);

// ---- attention.cpp

// Keys and values in pages of 16 tokens: [heads, pages, 2, dim rounded up to 16, 16] floats or halves.
struct Cache {
  void* data;
  int64_t pages, heads, dim;
  bool half;
};

// Sequence s has the rows starts[s] to starts[s + 1], which are the last of its lengths[s] tokens.
struct Sequences {
  const int32_t* starts;
  const int32_t* lengths;
  Rows<const int32_t> blocks;
  int64_t block_size;
};

void store_kv(Pool& pool, Heads keys, Heads values, const int32_t* slots, const Cache& cache);
void paged_attention(Pool& pool, Heads queries, const Cache& cache, const Sequences& sequences, float scale, Heads out);
// Every row attends to all rows of its segment, starts[s] to starts[s + 1].
void attention(Pool& pool, Heads queries, Heads keys, Heads values, const int32_t* starts, int64_t segments,
               float scale, Heads out);

// ---- sample.cpp

// A row of `settings` is temperature, top_k, top_p, min_p and a uniform number in [0, 1).
void sample(Pool& pool, Rows<const float> logits, Rows<const double> settings, int64_t* tokens);

}  // namespace MIRADA_ISA
