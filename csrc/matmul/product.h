// Matrix products: a block of rows times some panels of weights, with bias, activation, gate and residual.
#pragma once

#include <algorithm>

#include "matmul/operand.h"

namespace MIRADA_ISA {

constexpr int64_t kBlockRows = 192;  // rows that share one pass over a panel of weights: a multiple of any tile's
constexpr int64_t kMostPanels = 8;   // panels that share one pass over a chunk of those rows
constexpr int kMostStreamedRows = 3;

// How many panels a tile of so few rows reads side by side.
constexpr int streams_for(int rows) { return std::clamp(kTileRows / rows, 1, kMostStreams); }

// One thread's memory for a product.
struct alignas(64) Workspace {
  int32_t widened[kChunk * kPanel];
  int32_t sums[kMostPanels][kBlockRows * kPanel];
};

struct Piece;
struct Lookahead;

struct Product {
  Operand x;
  const Matrix& matrix;
  Epilogue epilogue;
  Rows<float> out;

  // At most kBlockRows rows from `first` on, times the panels from `begin` to `end`.
  void run(int64_t first, int64_t count, int64_t begin, int64_t end, Workspace& workspace) const;

  // For a few rows: `streams_for` them panels, `gap` apart. The chip fetches ahead in each stream by itself, so
  // several reach a speed that one cannot.
  void run_streams(int64_t first, int64_t count, int64_t panel, int64_t gap) const;
  static int streams(int64_t rows) { return rows <= kMostStreamedRows ? streams_for(rows) : 1; }

  // For so many rows: the rows of a tile, and the panels that make a task.
  static int64_t tile_rows(const Matrix& matrix, int64_t rows);
  static int64_t panel_grain(const Matrix& matrix, int64_t rows);

 private:
  template <class Tiles>
  void multiply_piece(int64_t first, int64_t count, const Piece& piece, Lookahead ahead, int32_t* sums,
                      int32_t* widened, const Tiles& each_tile) const;
  void expect(int64_t panel) const;
  void finish(int64_t first, int64_t count, int64_t panel, const int32_t* sums, int64_t part_gap) const;
};

// Tasks count through the panels of each block of rows. Calls task(block, first panel, end) for those in a range.
template <class Task>
void for_each_block(int64_t begin, int64_t end, int64_t panels, const Task& task) {
  for (int64_t block = begin / panels; block * panels < end; ++block)
    task(block, std::max<int64_t>(begin - block * panels, 0), std::min(end - block * panels, panels));
}

}  // namespace MIRADA_ISA
