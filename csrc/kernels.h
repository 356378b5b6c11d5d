// The kernels, on raw buffers. bindings.cpp checks shapes; a kernel checks the indices that it reads
// from a buffer, since those change between replays.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "runtime/pool.h"
#include "simd/simd.h"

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

enum class Activation { none, silu, gelu, gelu_tanh, quick_gelu, sigmoid };

// What a result does to the value in its place.
enum class Combine { overwrite, add, multiply };

// What values are clamped to.
struct Range {
  float low = -INFINITY, high = INFINITY;
  bool clamps() const { return low > -INFINITY || high < INFINITY; }
};

// ---- pack.cpp and linear.cpp

// How weights are stored, and what they are multiplied with. formats.h has the layouts.
enum class Format {
  float32,
  int16,  // with 16-bit activations, as are all but the last
  int12,
  int8,
  codes4,
  codes5,
  codes6,  // never with offsets
  codes8,
  bytes,  // with 8-bit activations
};

// 0 for a format without groups of codes.
constexpr int code_bits(Format format) {
  if (format < Format::codes4 || format > Format::codes8) return 0;
  return format == Format::codes8 ? 8 : 4 + static_cast<int>(format) - static_cast<int>(Format::codes4);
}

constexpr bool is_widened(Format format) { return format > Format::int16 && format < Format::bytes; }

constexpr int64_t kRotated = 64;  // inputs that a rotation mixes

// The inputs that share a scale as bytes, and those whose products are summed before the sum is widened.
constexpr int64_t kByteGroup = kByteSumsAreHalves ? 768 : 128;
constexpr int64_t kByteRun = kByteSumsAreHalves ? 32 : kByteGroup;

constexpr int64_t kChunk = 192;  // steps that a panel takes at a time: so much of it stays in the nearest cache

constexpr int64_t kCodeSpan = 256;  // inputs whose codes share a header
constexpr int64_t kStrip = 32;  // inputs whose codes fill whole lines

// What the header of a span of codes holds. codes.h has the layout.
struct Grouping {
  int32_t size = 0;  // the inputs that share a scale: a power of two from 16 to kCodeSpan
  bool offsets = false, units = false;

  int64_t header_lines(int64_t inputs) const {
    const int64_t groups = (inputs + size - 1) >> __builtin_ctz(size), pairs = offsets ? groups : (groups + 1) / 2;
    return units && pairs ? 1 + (pairs + 1) / 2 : pairs;
  }
};

// How one output's weights are stored.
struct Packing {
  Format format;
  bool rotated;       // whether the weights, and so the activations, go through `rotate_blocks` first
  Grouping grouping;  // for codes
  int64_t inputs;
  int64_t padded;  // the inputs, with zeros up to what a product takes together
  int64_t depth;   // the steps of a product: each takes one word of a row of activations
  int64_t chunk;   // the steps that a product takes at a time, at most kChunk
  int64_t lines;

  Packing(Format format, bool rotated, Grouping grouping, int64_t inputs);

  // The lines of a panel that come before this step, which ends a chunk.
  int64_t lines_before(int64_t step) const {
    if (const int bits = code_bits(format)) {
      const int64_t before = 2 * step;
      return before / kStrip * bits + before / kCodeSpan * grouping.header_lines(kCodeSpan) +
             grouping.header_lines(before % kCodeSpan);
    }
    switch (format) {
      case Format::int12:
        return step / 4 * 3;
      case Format::int8:
        return step / 2;
      case Format::bytes:
        return step + ceil_div(4 * step, kByteGroup);
      default:
        return step;
    }
  }
};

// How a matrix's stored columns differ from the true ones. Each of these is [inputs], or null.
struct Columns {
  const int32_t* order;  // the input that each belongs to
  const float* gains;    // what each was divided by before it was rotated
};

// A weight matrix in panels of outputs: [panels, parts, lines, kPanel] words of 32 bits. Two parts are a gate and the
// matrix that it gates; their panels take turns, so that memory is read in order.
struct Matrix : Packing {
  int32_t* words;
  float* scales;      // [panels, parts, kPanel]
  const float* bias;  // [panels, parts, kPanel]
  int64_t parts, outputs;
  Columns columns = {};

  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int32_t* panel(int64_t index) const { return words + index * lines * kPanel; }
};

// Weights that come as codes: each is offset + scale * code.
struct Codes {
  Rows<const uint8_t> codes;
  Rows<const float> scales, offsets;  // [outputs, groups]
  Rows<const float> units;            // [outputs, spans * 2], or [outputs, spans] without offsets
  int64_t group;                      // a multiple of the packing's, or all inputs
};

// Writes `source` as the outputs of one part, from output `first` on. Given floats, a matrix of codes finds its own.
template <class T>
void pack(Pool& pool, Rows<const T> source, const Matrix& matrix, int64_t part, int64_t first);
void pack(Pool& pool, const Codes& source, const Matrix& matrix, int64_t part, int64_t first);
void embed(Pool& pool, const Matrix& table, const int32_t* ids, Rows<float> out);

// What becomes of x W + bias: it is clamped, activated, multiplied by the second part's if there is one, and stored.
struct Epilogue {
  Activation activation;
  Combine combine = Combine::overwrite;
  Range range = {};
};

// The product reads x as if it were clamped to `range`.
void linear(Pool& pool, Rows<const float> x, Range range, const Matrix& matrix, Epilogue epilogue, Rows<float> out);

// ---- experts.cpp

// Each expert is a gated matrix and the matrix after it; all experts have the same sizes.
struct Experts {
  const Matrix *up, *down;
  int64_t count;
};

struct Router {
  bool renormalise, sigmoid;
  const float* bias;  // may be null; it counts for the choice alone
  float gain;
};

// The best experts of each row, the first among equals.
// A row whose entry in `wanted` is 0 gets the number of experts, which stands for none. `wanted` may have no data.
void route(Pool& pool, Rows<const float> logits, Router router, Rows<const float> wanted, Rows<int32_t> chosen,
           Rows<float> weights);
// Adds to each row of `out` the weighted outputs of its chosen experts.
void experts(Pool& pool, Rows<const float> x, Experts experts, Activation activation, Rows<const int32_t> chosen,
             Rows<const float> weights, Rows<float> out);

// ---- norm.cpp

// Normalises each head. With a bias it is a layer norm; without, the mean is left in.
void norm(Pool& pool, Heads x, const float* weight, const float* bias, float eps, Heads out);

// ---- elementwise.cpp

// Combines activation(x) with `to`, which may be x itself. A row of x with one value serves a whole row of `to`.
void put(Pool& pool, Rows<const float> x, Activation activation, Combine combine, Rows<float> to);
void scale_and_clamp(Pool& pool, Rows<float> x, float factor, Range range);

// ---- rotary.cpp

// A row of `table` is the cosines, then the sines, of positions[axes[i]][row] * frequencies[i].
void rotary_table(Pool& pool, Rows<const float> positions, const float* frequencies, const int32_t* axes,
                  Rows<float> table);
void rotate(Pool& pool, Heads x, Rows<const float> table);

// ---- attention.cpp

constexpr int64_t kMostDim = 1024;  // of a head

// Keys and values in pages of 16 tokens: [heads, pages, lines, 16] words. pages.h has the layout.
struct Cache {
  void* data;
  int64_t pages, heads, dim;
  bool integer;
  static int64_t lines(int64_t dim, bool integer) { return round_up(dim, kPage) * (integer ? 1 : 2) + 3; }
};

// Sequence s has the rows starts[s] to starts[s + 1], which are the last of its lengths[s] tokens.
struct Sequences {
  const int32_t* starts;
  const int32_t* lengths;
  Rows<const int32_t> blocks;
  int64_t block_size;
  bool causal;                     // if not, each row sees all `length` tokens
  const int32_t* ahead = nullptr;  // for each row, how many of the rows after it it sees too
};

void store_kv(Pool& pool, Heads keys, Heads values, const int32_t* slots, const Cache& cache);
// A query sees the last `window` tokens, its own included, or with 0 all before it.
void paged_attention(Pool& pool, Heads queries, const Cache& cache, const Sequences& sequences, float scale,
                     int64_t window, Heads out);
// Every row attends to all rows of its segment, starts[s] to starts[s + 1].
void attention(Pool& pool, Heads queries, Heads keys, Heads values, const int32_t* starts, int64_t segments,
               float scale, bool integer, Heads out);

// ---- delta_net.cpp

// A state is [value_heads, key_dim, value_dim], and then the convolution's last inputs, [taps - 1, channels].
struct DeltaNet {
  int64_t key_heads, key_dim, value_heads, value_dim, taps;
  const float* convolution;              // [taps, channels]
  const float *decay_rates, *step_bias;  // [value_heads]
  const float* norm;                     // [value_dim]
  float eps;

  int64_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int64_t state_size() const { return value_heads * key_dim * value_dim + (taps - 1) * channels(); }
};

struct DeltaInputs {
  Rows<const float> qkv, gate, beta, step;
};

// Sequence s has the rows starts[s] to starts[s + 1], and goes on from slot sources[s][0]. The state after row r is
// kept in slot targets[r]. A negative source is a state of zeros, and a negative target keeps nothing.
struct States {
  Rows<float> slots;
  const int32_t* starts;
  Rows<const int32_t> sources;
  const int32_t* targets;
};

void gated_delta_net(Pool& pool, const DeltaNet& net, const DeltaInputs& inputs, const States& states, Rows<float> out);

// ---- conformer.cpp

// Each channel on its own. The last tap weighs the row itself, and there are zeros before the first row.
void causal_convolution(Pool& pool, Rows<const float> x, Rows<const float> taps, Rows<float> out);
// Row i sees row i - d for each row d of `relative`, which is added to that key. Scores are soft-capped.
void local_attention(Pool& pool, Heads queries, Heads keys, Heads values, Heads relative, float cap, Heads out);

// ---- sample.cpp

// A row of `settings` is temperature, top_k, top_p, min_p and a uniform number in [0, 1).
void sample(Pool& pool, Rows<const float> logits, Rows<const double> settings, int64_t* tokens);

}  // namespace MIRADA_ISA
