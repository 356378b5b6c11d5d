#include "matmul/product.h"

#include <optional>

#include "simd/functions.h"
#include "matmul/multiply.h"
#ifdef MIRADA_HAS_AMX
#include "matmul/multiply_amx.h"
#endif

namespace MIRADA_ISA {
namespace {

constexpr int64_t kNearBytes = 320 << 10;  // of rows that stay in the core's own cache while a whole panel goes by

// Rows that are too large for that take several panels at a time, chunk by chunk.
bool shares_chunks(const Matrix& matrix, int64_t rows) {
  return matrix.depth > matrix.chunk && rows * matrix.depth * 4 > kNearBytes;
}

// Fetches as much as `sized` holds, from `from` on, in so many octets.
Lookahead paced(const void* from, const Piece& sized, int64_t octets) {
  const int64_t step = ceil_div(4 * (sized.end - sized.begin), octets);
  return {static_cast<const char*>(from), ceil_div(step, 64), step};
}

// Calls body with the activation as a compile-time constant.
template <Activation Kind = Activation::sigmoid, class Body>
MIRADA_INLINE void with_activation(Activation kind, const Body& body) {
  if constexpr (Kind != Activation::none)
    if (kind != Kind) return with_activation<static_cast<Activation>(static_cast<int>(Kind) - 1)>(kind, body);
  body(std::integral_constant<Activation, Kind>{});
}

}  // namespace

int64_t Product::tile_rows(const Matrix& matrix, int64_t rows) {
  if (uses_amx(matrix.format, rows)) return matrix.format == Format::bytes ? 2 * kAmxRows : kAmxRows;
  return matrix.format == Format::bytes && rows > kTileRows ? kByteTileRows : kTileRows;
}

int64_t Product::panel_grain(const Matrix& matrix, int64_t rows) {
  return shares_chunks(matrix, rows) ? kMostPanels / matrix.parts / 2 : 1 + 16384 / (matrix.lines * kPanel * rows);
}

// Multiplies the rows by one piece. each_tile(from, to, run) calls run(first row, rows) for each tile of those rows.
template <class Tiles>
MIRADA_INLINE void Product::multiply_piece(int64_t first, int64_t count, const Piece& piece, Lookahead ahead,
                                           int32_t* sums, int32_t* widened, const Tiles& each_tile) const {
  const int64_t index = x.index_of(first, piece.first);
  auto each_vector_tile = [&](int64_t from, int64_t to, const auto& run) MIRADA_INLINED {
    each_tile(from, to, [&](int64_t row, int64_t rows) {
      with_height(rows, [&](auto height) { run(height, x.chunks + index + row, sums + row * kPanel); });
    });
  };
  with_format(matrix.format, [&](auto format) {
    constexpr Format F = format();
#ifdef MIRADA_HAS_AMX
    if constexpr (F == Format::bytes) {
      if (uses_amx(F, count))
        return each_tile(0, count, [&](int64_t row, int64_t rows) {
          multiply_bytes_on_amx(x.chunks + index + row, rows, piece, ahead, sums + row * kPanel);
        });
    } else if (uses_amx(F, count)) {
      split_piece<F>(piece, widened);
      return each_tile(0, count, [&](int64_t row, int64_t rows) {
        multiply_split_on_amx(x.split + index + row, rows, piece, widened, ahead, sums + row * kPanel);
      });
    }
#endif
    if constexpr (F == Format::bytes) {
      each_vector_tile(0, count,
                       [&](auto height, auto* x, auto* to) { multiply_bytes<height()>(x, piece, ahead, to); });
    } else if (F == Format::float32 || count <= kTileRows) {
      each_vector_tile(0, count, [&](auto height, auto* x, auto* to) {
        if constexpr (code_bits(F) && height() <= kMostStreamedRows)
          multiply_codes<code_bits(F), height()>(x, piece, to);
        else
          multiply<F, height()>(x, piece, ahead, to);
      });
    } else {
      // The first tile widens narrow weights for the others. Codes need the multipliers for that, so where Winograd's
      // inner product relieves those, it is faster to widen first and use it for every tile.
      constexpr int64_t kFirstRows = kWinograd && code_bits(F) ? 0 : kTileRows;
      if constexpr (kFirstRows == 0)
        widen<F>(piece, widened);
      else
        each_tile(0, kTileRows, [&](int64_t, int64_t) {
          multiply<F, kTileRows, kPanelVecs, is_widened(F)>(x.chunks + index, piece, ahead, sums, widened);
        });
      const Piece wide = is_widened(F) ? piece.widened(widened) : piece;
      const ColumnTerms columns(wide, largest_weight(F));
      each_vector_tile(kFirstRows, count, [&](auto height, auto* x, auto* to) {
        if constexpr (kWinograd)
          if (largest_weight(F) || columns.fit(x, height()))
            return multiply_winograd<height()>(x, wide, columns, ahead, to);
        multiply<Format::int16, height()>(x, wide, ahead, to);
      });
    }
  });
}

// Fetches what `finish` will need. GCC would drop a call that does nothing else, so it is inlined.
MIRADA_INLINE void Product::expect(int64_t panel) const {
  const int64_t words = matrix.parts * kPanel;
  prefetch(matrix.scales + panel * words, words);
  prefetch(matrix.bias + panel * words, words);
}

void Product::run(int64_t first, int64_t count, int64_t begin, int64_t end, Workspace& workspace) const {
#ifdef MIRADA_HAS_AMX
  std::optional<TileUnit> unit;
  if (uses_amx(matrix.format, count)) unit.emplace();
#endif
  const int64_t parts = matrix.parts, height = tile_rows(matrix, count), tiles = ceil_div(count, height);
  const bool shared = shares_chunks(matrix, count);
  const int64_t together = shared ? kMostPanels : 1;
  const int64_t lead = count <= kTileRows ? kLead : matrix.lines_before(std::min(matrix.chunk, matrix.depth)) * kPanel;
  for (int64_t from = begin * parts; from < end * parts; from += together) {
    const int64_t to = std::min(from + together, end * parts);
    for (int64_t step = 0; step < matrix.depth; step += matrix.chunk)
      for (int64_t index = from; index < to; ++index) {
        const Piece piece = piece_of(matrix, index, step);
        const bool last = step + matrix.chunk >= matrix.depth;
        // The tiles share the job of fetching the next piece, so memory is busy for as long as they compute.
        const Piece next = !shared          ? piece
                           : index + 1 < to ? piece_of(matrix, index + 1, step)
                           : last           ? piece_of(matrix, to, 0)
                                            : piece_of(matrix, from, step + matrix.chunk);
        const Lookahead ahead = paced(next.begin + (shared ? 0 : lead), next, tiles * piece.depth / kOctet);
        const int64_t slot = shared ? index - from : index % parts, panel = index / parts;
        const bool finishes = last && index % parts == parts - 1;
        auto each_tile = [&](int64_t from_row, int64_t to_row, const auto& run_tile) MIRADA_INLINED {
          for (int64_t row = from_row; row < to_row; row += height) {
            const int64_t rows = std::min(height, to_row - row);
            if (finishes)
              for (int64_t r = 0; r < rows; ++r) prefetch(out[first + row + r] + panel * kPanel, kPanel);
            run_tile(row, rows);
            if (finishes)
              finish(first + row, rows, panel, workspace.sums[slot + 1 - parts] + row * kPanel, kBlockRows * kPanel);
          }
        };
        if (finishes) expect(panel);
        multiply_piece(first, count, piece, ahead, workspace.sums[slot], workspace.widened, each_tile);
      }
  }
}

void Product::run_streams(int64_t first, int64_t count, int64_t panel, int64_t gap) const {
  with_height<kMostStreamedRows>(count, [&](auto height) {
    constexpr int kRows = height(), kStreams = streams_for(kRows), kVecs = kStreams * kPanelVecs;
    alignas(64) int32_t sums[2][kRows][kStreams][kPanel];
    const int64_t parts = matrix.parts;
    for (int stream = 0; stream < kStreams; ++stream) expect(panel + stream * gap);
    with_format(matrix.format, [&](auto format) {
      for (int64_t part = 0; part < parts; ++part)
        for (int64_t step = 0; step < matrix.depth; step += matrix.chunk) {
          const Piece piece = piece_of(matrix, panel * parts + part, step, gap * parts * matrix.lines * kPanel);
          Lookahead none{};
          const Chunk* rows = x.chunks + x.index_of(first, step);
          if constexpr (format() == Format::bytes)
            multiply_bytes<kRows, kVecs>(rows, piece, none, sums[part][0][0]);
          else if constexpr (code_bits(format()))
            multiply_codes<code_bits(format()), kRows, kStreams>(rows, piece, sums[part][0][0]);
          else
            multiply<format(), kRows, kVecs>(rows, piece, none, sums[part][0][0]);
        }
    });
    for (int row = 0; row < kRows; ++row)
      for (int stream = 0; stream < kStreams; ++stream)
        finish(first + row, 1, panel + stream * gap, sums[0][row][stream], kRows * kStreams * kPanel);
  });
}

// `sums` are [count, kPanel] for the first part, and those of the second are `part_gap` words further on.
void Product::finish(int64_t first, int64_t count, int64_t panel, const int32_t* sums, int64_t part_gap) const {
  const bool floats = matrix.format == Format::float32 || matrix.format == Format::bytes;
  const bool gated = matrix.parts == 2, clamps = epilogue.range.clamps();
  const Range range = epilogue.range;
  const Combine combine = epilogue.combine;
  const float* row_scales = x.scales + first;
  const int64_t stride = out.stride;
  with_activation(epilogue.activation, [&](auto kind) MIRADA_INLINED {
    for (int64_t column = 0; column < kPanel; column += kLanes) {
      const int64_t at = panel * matrix.parts * kPanel + column, left = matrix.outputs - panel * kPanel - column;
      const Vec scales[] = {load(matrix.scales + at), load(matrix.scales + at + gated * kPanel)};
      const Vec bias[] = {load(matrix.bias + at), load(matrix.bias + at + gated * kPanel)};
      float* to = out[first] + panel * kPanel + column;
      for (int64_t row = 0; row < count; ++row, to += stride) {
        auto value = [&](int part) MIRADA_INLINED {
          const IntVec sum = load(sums + part * part_gap + row * kPanel + column);
          return multiply_add((floats ? Vec(sum) : to_float(sum)) * scales[part], splat(row_scales[row]), bias[part]);
        };
        Vec y = activate(kind(), clamps ? clamp(value(0), range) : value(0));
        if (gated) y *= value(1);
        store_combined(combine, to, y, left);
      }
    }
  });
}

}  // namespace MIRADA_ISA
