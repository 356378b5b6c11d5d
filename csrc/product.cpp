#include "product.h"

#include "formats.h"
#include "functions.h"
#include "quantise.h"

namespace MIRADA_ISA {
namespace {

constexpr int64_t kLineBytes = 4 * kPanel;
constexpr int64_t kLead = 16;  // lines that a lone tile fetches ahead of itself

// Asks for memory at a steady pace while a tile computes.
struct Lookahead {
  const char* first;
  int64_t step;
  MIRADA_INLINE void operator()(int64_t line) const { __builtin_prefetch(first + line * step); }
};

template <Format F, int Height>
__attribute__((noinline)) void multiply(const int32_t* x, int64_t stride, const Matrix& matrix, const int32_t* panel,
                                        int64_t depth, Lookahead ahead, float* out) {
  Tile<Height, std::conditional_t<F == Format::float32, Vec, IntVec>> tile;
  auto add = [&](int64_t k, const auto* columns) MIRADA_INLINED { tile.add_columns(x + k, stride, columns); };
  read_panel<F>(matrix, panel, depth, add, ahead);
  tile.save(out, kPanel);
}

// Where bytes are summed in 16 bits, twice as many are multiplied at once, and the sums are widened once a group.
template <int Height>
__attribute__((noinline)) void multiply_bytes(const int32_t* x, int64_t stride, const int32_t* line, int64_t depth,
                                              Lookahead ahead, float* out) {
  constexpr int kSteps = kByteGroup / 4;
  IntVec totals[Height][kPanelVecs] = {};
  for (int64_t k = 0, index = 0; k < depth; k += kSteps, index += kSteps + 1, line += (kSteps + 1) * kPanel) {
    IntVec sums[Height][kPanelVecs];
    ahead(index);
#pragma GCC unroll 16
    for (int r = 0; r < Height; ++r)
      for (int v = 0; v < kPanelVecs; ++v) sums[r][v] = load(line + v * kLanes);
#pragma GCC unroll 8
    for (int j = 0; j < kSteps; ++j) {
      ahead(index + 1 + j);
      IntVec columns[kPanelVecs];
      for (int v = 0; v < kPanelVecs; ++v) columns[v] = load(line + (1 + j) * kPanel + v * kLanes);
#pragma GCC unroll 16
      for (int r = 0; r < Height; ++r) {
        const IntVec value = IntVec(splat(read<float>(x + r * stride + k + j)));
        for (int v = 0; v < kPanelVecs; ++v) sums[r][v] = add_byte_products(value, columns[v], sums[r][v]);
      }
    }
    const IntVec ones = IntVec{} + 0x10001;
#pragma GCC unroll 16
    for (int r = 0; r < Height; ++r)
      for (int v = 0; v < kPanelVecs; ++v)
        totals[r][v] = kByteSumsAreHalves ? multiply_add(sums[r][v], ones, totals[r][v]) : totals[r][v] + sums[r][v];
  }
  for (int r = 0; r < Height; ++r)
    for (int v = 0; v < kPanelVecs; ++v) store(out + r * kPanel + v * kLanes, to_float(totals[r][v]));
}

template <class Body>
MIRADA_INLINE void with_activation(Activation kind, const Body& body) {
  if (kind == Activation::none) return body([](Vec v) MIRADA_INLINED { return v; });
  body([kind](Vec v) MIRADA_INLINED { return activate(kind, v); });
}

}  // namespace

Operand operand_of(Pool& pool, Rows<const float> x, const Matrix& matrix) {
  if (matrix.format == Format::float32)
    return {{reinterpret_cast<const int32_t*>(x.data), x.count, x.width, x.stride}, nullptr};
  const bool bytes = matrix.format == Format::bytes;
  const int64_t padded = matrix.padded, depth = padded / (bytes ? 4 : 2), room = round_up(padded, kRotated);
  const int64_t stride =
      (ceil_div(depth, kPanel) | 1) * kPanel;  // an odd number of cache lines, to spread over the sets
  int32_t* words = pool.operands.take<int32_t>(x.count * (stride + 1) + pool.threads() * room);
  float *buffers = reinterpret_cast<float*>(words + x.count * stride), *scales = buffers + pool.threads() * room;
  pool.run(x.count, row_grain(x.width), [&](int64_t begin, int64_t end, int thread) {
    float* turned = buffers + thread * room;
    for (int64_t row = begin; row < end; ++row) {
      int32_t* to = words + row * stride;
      if (matrix.rotated) rotate_blocks(x[row], x.width, padded, turned);
      scales[row] = bytes            ? quantise(turned, padded, kByteOffset, reinterpret_cast<uint8_t*>(to))
                    : matrix.rotated ? quantise(turned, padded, padded, reinterpret_cast<int16_t*>(to))
                                     : quantise(x[row], x.width, padded, reinterpret_cast<int16_t*>(to));
    }
  });
  return {{words, x.count, depth, stride}, scales};
}

// The unscaled sums of panel `index`, counted through the parts, into sums[count][16].
void Product::project(int64_t first, int64_t count, int64_t index, int32_t* spare, float* sums) const {
  const int64_t lines = matrix.lines, depth = x.rows.width, tiles = ceil_div(count, kTileRows);
  const int32_t* panel = matrix.panel(index);
  // The tiles share the job of fetching the next panel, so memory is busy for as long as they compute.
  const char* next = reinterpret_cast<const char*>(panel + (tiles == 1 ? kLead : lines) * kPanel);
  auto each_tile = [&](int64_t fetches, const auto& kernel) {
    const int64_t step = ceil_div(lines * kLineBytes, tiles * fetches);
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t height = ceil_div(count - row, tiles - tile);
      const Lookahead ahead{next + tile * fetches * step, step};
      with_height(height, [&](auto rows) { kernel(rows, x.rows[first + row], ahead, sums + row * kPanel); });
      row += height;
    }
  };
  auto as = [&](auto format, const int32_t* words, int64_t fetches) {
    each_tile(fetches, [&](auto rows, const int32_t* left, Lookahead ahead, float* to) {
      if constexpr (format() == Format::bytes)
        multiply_bytes<rows()>(left, x.rows.stride, words, depth, ahead, to);
      else
        multiply<format(), rows()>(left, x.rows.stride, matrix, words, depth, ahead, to);
    });
  };
  with_format(matrix.format, [&](auto format) {
    if constexpr (format() == Format::int8 || format() == Format::int4)
      if (tiles > (format() == Format::int8 ? 2 : 1)) {  // widening once beats widening in each tile
        widen_panel<format()>(matrix, panel, spare);
        return as(std::integral_constant<Format, Format::int16>{}, spare, depth);
      }
    as(format, panel, lines);
  });
}

void Product::run(int64_t first, int64_t count, int64_t panel, int32_t* spare) const {
  alignas(64) float sums[2][kBlockRows * kPanel];
  const int64_t columns = matrix.outputs - panel * kPanel, parts = matrix.parts;
  Vec scales[2][kPanelVecs], biases[2][kPanelVecs];
  for (int64_t row = 0; row < count; ++row) __builtin_prefetch(out[first + row] + panel * kPanel, 1);
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t index = panel * parts + part;
    __builtin_prefetch(matrix.scales + index * kPanel), __builtin_prefetch(matrix.bias + index * kPanel);
    project(first, count, index, spare, sums[part]);
    for (int v = 0; v < kPanelVecs; ++v) {
      scales[part][v] = load(matrix.scales + index * kPanel + v * kLanes);
      biases[part][v] = load(matrix.bias + index * kPanel + v * kLanes);
    }
  }
  with_activation(activation, [&](const auto& activated) MIRADA_INLINED {
    for (int64_t row = 0; row < count; ++row) {
      const Vec own = splat(x.scales ? x.scales[first + row] : 1.f);
      float* to = out[first + row] + panel * kPanel;
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVecs; ++v) {
        auto value = [&](int part) MIRADA_INLINED {
          return multiply_add(load(sums[part] + row * kPanel + v * kLanes) * scales[part][v], own, biases[part][v]);
        };
        Vec y = activated(value(0));
        if (parts == 2) y *= value(1);
        if (accumulate) y += load(to + v * kLanes, columns - v * kLanes);
        store(to + v * kLanes, y, columns - v * kLanes);
      }
    }
  });
}

}  // namespace MIRADA_ISA
