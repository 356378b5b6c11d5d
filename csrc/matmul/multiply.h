// The inner loops of a product: a tile of rows times a piece of a panel. Each adds to sums[rows][columns], or begins
// them with the panel's first piece. Sums are 32-bit integers for the formats that read as int16, and else floats.
#pragma once

#include "matmul/formats.h"
#include "matmul/operand.h"
#include "simd/winograd.h"

namespace MIRADA_ISA {

template <Format F>
using SumOf = std::conditional_t<F == Format::float32 || F == Format::bytes, Vec, IntVec>;

constexpr int64_t kLead = 2048;  // words that a lone tile fetches ahead of itself

// Asks for memory at a steady pace while tiles compute: some cache lines at each octet.
struct Lookahead {
  const char* next;
  int64_t lines, step;

  MIRADA_INLINE void operator()() {
    for (int64_t i = 0; i < lines; ++i) __builtin_prefetch(next + 64 * i, 0, kWeightLocality);
    next += step;
  }
};

// With `Widens`, the weights are also written to `widened` as an int16 piece, for the tiles that follow.
template <Format F, int Height, int Vecs = kPanelVecs, bool Widens = false>
__attribute__((noinline)) void multiply(const Chunk* x, const Piece& piece, Lookahead& lookahead, int32_t* sums,
                                        int32_t* widened = nullptr) {
  using Sum = SumOf<F>;
  Tile<Height, Sum, Vecs> tile;
  Lookahead ahead = lookahead;
  if (piece.continues()) tile.load(sums);
  auto add = [&](int64_t k, const auto& column) MIRADA_INLINED {
    tile.add(x->words + k, kChunkStride, [&](int v) MIRADA_INLINED {
      const Sum weights = column(v);
      if constexpr (Widens) write(widened + k * kPanel + v * kLanes, weights);
      return weights;
    });
  };
  read_piece<F, Vecs>(piece, add, ahead);
  tile.save(sums);
  lookahead.next = ahead.next;
}

// Writes a piece as int16 lines.
template <Format F>
__attribute__((noinline)) void widen(const Piece& piece, int32_t* lines) {
  auto keep = [lines](int64_t k, const auto& column) MIRADA_INLINED {
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVecs; ++v) write(lines + k * kPanel + v * kLanes, column(v));
  };
  read_piece<F, kPanelVecs>(piece, keep, [] {});
}

// Multiplies with the 4-bit codes themselves, and applies their step and centre to the strip's sum. Integers make that
// the same as `multiply`, in under two thirds of the instructions for one row.
template <int Height>
MIRADA_INLINE void add_plain_codes(Tile<Height, IntVec>& tile, const Chunk* x, int64_t k, const Strip<4>& strip) {
  Tile<Height, IntVec> plain;
#pragma GCC unroll 16
  for (int step = 0; step < kStripSteps; ++step)
    plain.add(x->words + k + step, kChunkStride, [&](int v) MIRADA_INLINED { return IntVec(strip.codes(step, v)); });
  Level levels[kPanelVecs];
  strip.read_levels(0, levels);
  plain.each([&](int row, int column, IntVec sum) MIRADA_INLINED {
    const Level& level = levels[column / kLanes];
    const BitsVec step = BitsVec(IntVec(level.whole_step()) >> 16), centre = BitsVec(IntVec(level.centre) >> 16);
    const BitsVec values = broadcast<BitsVec>(x[row].words + Chunk::kStripSums + k / kStripSteps);
    IntVec& total = tile.sums[row][column / kLanes];
    total = IntVec(BitsVec(total) + (BitsVec(sum) - (values << 3)) * step + values * centre);
  });
}

// For a few rows. The panels take turns strip by strip, so that only one has its levels in registers.
template <int Bits, int Height, int Panels = 1>
__attribute__((noinline)) void multiply_codes(const Chunk* x, const Piece& given, int32_t* sums) {
  const Piece piece = given;
  Tile<Height, IntVec> tiles[Panels];
  if (piece.continues())
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) tiles[panel].load(sums + panel * kPanel, Panels * kPanel);
  constexpr int kFetched = (Bits + 1) * kPanel;  // a strip, and its share of the header
  const int32_t* ahead = piece.begin + kLead / Panels;
  for (int64_t k = 0; k < piece.depth; k += kStripSteps, ahead += kFetched) {
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) {
#pragma GCC unroll 32
      for (int word = 0; word < kFetched; word += 16)
        __builtin_prefetch(ahead + panel * piece.gap + word, 0, kWeightLocality);
      Strip<Bits> strip = piece.strip<Bits>(k, panel);
      if constexpr (Bits == 4)
        add_plain_codes(tiles[panel], x, k, strip);
      else
        strip.widen([&](int step, const auto& column)
                        MIRADA_INLINED { tiles[panel].add(x->words + k + step, kChunkStride, column); });
    }
  }
#pragma GCC unroll 4
  for (int panel = 0; panel < Panels; ++panel) tiles[panel].save(sums + panel * kPanel, Panels * kPanel);
}

constexpr int kByteTileRows = std::min(6, kTileRows);  // so that the floats stay in registers too

// Each group is summed exactly, in integers, and then scaled and added to the floats in order of depth.
template <int Height, int Vecs = kPanelVecs>
__attribute__((noinline)) void multiply_bytes(const Chunk* x, const Piece& given, Lookahead& lookahead, int32_t* sums) {
  constexpr int64_t kGroup = kByteGroup / 4, kRun = kByteRun / 4;
  const Piece piece = given;
  Lookahead ahead = lookahead;
  const int32_t* line = piece.begin;
  Tile<Height, Vec, Vecs> totals;
  if (piece.continues()) totals.load(sums);
  for (int64_t k = 0, group = 0; k < piece.depth; ++group) {
    const int32_t* scales = std::exchange(line, line + kPanel);
    Tile<Height, IntVec, Vecs> whole;
    const int64_t group_end = std::min(piece.depth, k + kGroup);
    do {
      Tile<Height, IntVec, Vecs> run;
      run.each([&](int row, int, IntVec& sum) MIRADA_INLINED { sum = broadcast<IntVec>(x[row].starts + k / kRun); });
      do {
        ahead();
#pragma GCC unroll 8
        for (int j = 0; j < kOctet; ++j, ++k, line += kPanel) {
          IntVec columns[Vecs];
#pragma GCC unroll 16
          for (int v = 0; v < Vecs; ++v) columns[v] = load(piece.at(line, v));
#pragma GCC unroll 16
          for (int r = 0; r < Height; ++r) {
            const IntVec value = broadcast<IntVec>(x[r].words + k);
#pragma GCC unroll 16
            for (int v = 0; v < Vecs; ++v) run.sums[r][v] = add_byte_products(columns[v], value, run.sums[r][v]);
          }
        }
      } while (!kByteSumsAreHalves && k < group_end);
      run.each([&](int row, int column, IntVec sum) MIRADA_INLINED {
        IntVec& total = whole.sums[row][column / kLanes];
        total = kByteSumsAreHalves ? multiply_add(sum, IntVec{} + 0x10001, total) : sum;
      });
    } while (kByteSumsAreHalves && k < group_end);
    Vec own[Vecs];
#pragma GCC unroll 16
    for (int v = 0; v < Vecs; ++v) own[v] = read<Vec>(piece.at(scales, v));
    whole.each([&](int row, int column, IntVec sum) MIRADA_INLINED {
      Vec& total = totals.sums[row][column / kLanes];
      total = multiply_add(to_float(sum) * own[column / kLanes], splat(x[row].scales[group]), total);
    });
  }
  totals.save(sums);
  lookahead.next = ahead.next;
}

// What Winograd's inner product needs to know of an int16 piece.
struct ColumnTerms {
  BitsVec terms[kPanelVecs] = {};
  int32_t peak;

  ColumnTerms(const Piece& piece, int known_peak) : peak(known_peak) {
    if constexpr (!kWinograd) return;
    for (int v = 0; v < kPanelVecs; ++v) {
      BitsVec sum{};
      for (const int32_t* line = piece.begin; line < piece.end; line += kOctet * kPanel)
        sum += column_terms(line + v * kLanes, kPanel);
      terms[v] = sum;
    }
    if (known_peak) return;
    Peak found;
    for (const int32_t* words = piece.begin; words < piece.end; words += kLanes) found.add(load(words));
    peak = found.get();
  }

  bool fit(const Chunk* x, int64_t rows) const {
    int32_t largest = 0;
    for (int64_t r = 0; r < rows; ++r) largest = std::max(largest, x[r].peak);
    return largest + peak <= kLargestPairSum;
  }
};

template <int Height>
__attribute__((noinline)) void multiply_winograd(const Chunk* x, const Piece& piece, const ColumnTerms& columns,
                                                 Lookahead& lookahead, int32_t* sums) {
  Tile<Height, IntVec> tile;
  Lookahead ahead = lookahead;
  const bool continues = piece.continues();
  tile.each([&](int row, int column, IntVec& sum) MIRADA_INLINED {
    const BitsVec before = continues ? read<BitsVec>(sums + row * kPanel + column) : BitsVec{};
    sum = IntVec(before - columns.terms[column / kLanes] - broadcast<BitsVec>(&x[row].term));
  });
  const int32_t* line = piece.begin;
  for (int64_t k = 0, depth = piece.depth; k < depth; k += kOctet, line += kOctet * kPanel) {
    ahead();
    add_octet(tile, x->words + k, kChunkStride,
              [&](int step, int v) MIRADA_INLINED { return load(line + step * kPanel + v * kLanes); });
  }
  tile.save(sums);
  lookahead.next = ahead.next;
}

}  // namespace MIRADA_ISA
