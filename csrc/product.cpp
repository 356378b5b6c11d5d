#include "product.h"

#include "formats.h"
#include "functions.h"
#include "quantise.h"

namespace MIRADA_ISA {
namespace {

constexpr int64_t kLineBytes = 4 * kPanel;
constexpr int64_t kLead = 8;  // lines that a lone tile fetches ahead of itself

template <Format F>
using SumOf = std::conditional_t<F == Format::float32, Vec, IntVec>;

// Asks for memory at a steady pace while a tile computes.
struct Lookahead {
  const char* next;
  int64_t step;
  MIRADA_INLINE void operator()() { __builtin_prefetch(std::exchange(next, next + step)); }
};

// Narrower weights are also written to `widened` as an int16 panel, which the tiles that follow read instead.
template <Format F, int Height>
__attribute__((noinline)) void multiply(const int32_t* x, int64_t stride, const Matrix& matrix, const int32_t* panel,
                                        int64_t depth, Lookahead ahead, int32_t* widened, float* out) {
  Tile<Height, SumOf<F>> tile;
  auto add = [&](int64_t k, const auto& column) MIRADA_INLINED {
    tile.add_columns(x + k, stride, [&](int v) MIRADA_INLINED {
      const SumOf<F> weights = column(v);
      if constexpr (is_widened(F)) write(widened + k * kPanel + v * kLanes, weights);
      return weights;
    });
  };
  read_panels<F, kPanelVecs>(matrix, panel, 0, depth, add, ahead);
  tile.save(out, kPanel);
}

template <Format F, int Height, int Streams>
__attribute__((noinline)) void multiply_streams(const int32_t* x, int64_t stride, const Matrix& matrix,
                                                const int32_t* panel, int64_t gap, int64_t depth, float* out) {
  Tile<Height, SumOf<F>, Streams * kPanelVecs> tile;
  auto add = [&](int64_t k, const auto& column) MIRADA_INLINED { tile.add_columns(x + k, stride, column); };
  read_panels<F, Streams * kPanelVecs>(matrix, panel, gap, depth, add, [] {});
  tile.save(out, Streams * kPanel);
}

// Where bytes are summed in 16 bits, twice as many are multiplied at once, and the sums are widened once a group.
template <int Height>
__attribute__((noinline)) void multiply_bytes(const int32_t* x, int64_t stride, const int32_t* line, int64_t depth,
                                              Lookahead ahead, float* out) {
  constexpr int kSteps = kByteGroup / 4;
  IntVec totals[Height][kPanelVecs] = {};
  for (int64_t k = 0; k < depth; k += kSteps, line += (kSteps + 1) * kPanel) {
    IntVec sums[Height][kPanelVecs];
    ahead();
#pragma GCC unroll 16
    for (int r = 0; r < Height; ++r)
      for (int v = 0; v < kPanelVecs; ++v) sums[r][v] = load(line + v * kLanes);
#pragma GCC unroll 8
    for (int j = 0; j < kSteps; ++j) {
      ahead();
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
  const bool widens = is_widened(matrix.format);
  const int64_t later = widens ? depth : lines, step = ceil_div(lines * kLineBytes, lines + (tiles - 1) * later);
  Lookahead ahead{reinterpret_cast<const char*>(panel + (tiles == 1 ? kLead : lines) * kPanel), step};
  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    const int64_t height = (count - row) / (tiles - tile);
    const int32_t* left = x.rows[first + row];
    const bool widened = widens && tile > 0;
    with_format(widened ? Format::int16 : matrix.format, [&](auto format) {
      with_height(height, [&](auto rows) {
        if constexpr (format() == Format::bytes)
          multiply_bytes<rows()>(left, x.rows.stride, panel, depth, ahead, sums + row * kPanel);
        else
          multiply<format(), rows()>(left, x.rows.stride, matrix, widened ? spare : panel, depth, ahead, spare,
                                     sums + row * kPanel);
      });
    });
    ahead.next += (tile ? later : lines) * step;
    row += height;
  }
}

// Fetches what `finish` will need. GCC would drop a call that does nothing else, so it is inlined.
MIRADA_INLINE void Product::expect(int64_t first, int64_t count, int64_t panel) const {
  for (int64_t row = 0; row < count; ++row) __builtin_prefetch(out[first + row] + panel * kPanel, 1);
  for (int64_t at = panel * matrix.parts * kPanel; at < (panel + 1) * matrix.parts * kPanel; at += kPanel)
    __builtin_prefetch(matrix.scales + at), __builtin_prefetch(matrix.bias + at);
}

void Product::run(int64_t first, int64_t count, int64_t panel, int32_t* spare) const {
  alignas(64) float sums[2][kBlockRows * kPanel];
  expect(first, count, panel);
  for (int64_t part = 0; part < matrix.parts; ++part)
    project(first, count, panel * matrix.parts + part, spare, sums[part]);
  finish(first, count, panel, sums[0], sums[1]);
}

void Product::run_streams(int64_t panel, int64_t gap) const {
  with_height<kMostStreamedRows>(x.rows.count, [&](auto rows) {
    constexpr int kRows = rows(), kStreams = streams_for(kRows);
    alignas(64) float sums[2][kRows][kStreams][kPanel];
    for (int stream = 0; stream < kStreams; ++stream) expect(0, kRows, panel + stream * gap);
    with_format(matrix.format, [&](auto format) {
      if constexpr (format() <= Format::int8)
        for (int64_t part = 0; part < matrix.parts; ++part)
          multiply_streams<format(), kRows, kStreams>(
              x.rows[0], x.rows.stride, matrix, matrix.panel(panel * matrix.parts + part),
              gap * matrix.parts * matrix.lines * kPanel, x.rows.width, reinterpret_cast<float*>(sums[part]));
    });
    for (int row = 0; row < kRows; ++row)
      for (int stream = 0; stream < kStreams; ++stream)
        finish(row, 1, panel + stream * gap, sums[0][row][stream], sums[1][row][stream]);
  });
}

void Product::finish(int64_t first, int64_t count, int64_t panel, const float* sums, const float* gated) const {
  const int64_t columns = matrix.outputs - panel * kPanel, parts = matrix.parts;
  const float *scales = matrix.scales + panel * parts * kPanel, *bias = matrix.bias + panel * parts * kPanel;
  with_activation(activation, [&](const auto& activated) MIRADA_INLINED {
    for (int64_t row = 0; row < count; ++row) {
      const Vec own = splat(x.scales ? x.scales[first + row] : 1.f);
      float* to = out[first + row] + panel * kPanel;
#pragma GCC unroll 4
      for (int column = 0; column < kPanel; column += kLanes) {
        auto value = [&](const float* from, int at) MIRADA_INLINED {
          return multiply_add(load(from + row * kPanel + column) * load(scales + at), own, load(bias + at));
        };
        Vec y = activated(value(sums, column));
        if (parts == 2) y *= value(gated, kPanel + column);
        if (accumulate) y += load(to + column, columns - column);
        store(to + column, y, columns - column);
      }
    }
  });
}

}  // namespace MIRADA_ISA
