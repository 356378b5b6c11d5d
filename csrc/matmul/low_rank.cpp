#include "matmul/low_rank.h"

#include <algorithm>

#include "simd/tile.h"

namespace MIRADA_ISA {
namespace {

constexpr int kRunRows = kLanes == 16 ? 6 : 2;  // as many as leave the sums in registers
constexpr int kChains = 4;                      // of sums for each row, so that a lone row does not wait for its own
constexpr int64_t kAhead = 1536;                // words that are fetched before they are read

constexpr int step_lines(bool integer) { return integer ? 3 : kUpdateStep; }

// Neighbouring rows with the same slot, which share one pass over its weights.
struct Run {
  int32_t first, count, slot;
};

// Where the pieces of one update start, in words.
struct Update {
  int64_t rank, outputs, down_panel, up_panel, down, up, gains, offsets, end;
  bool affine;

  Update(const LowRanks& all, int64_t inputs, int64_t slot, int64_t part) {
    const int32_t* header = all.headers[slot * all.parts + part];
    const int64_t step = step_lines(all.integer) * kUpdatePanel;
    rank = header[0];
    affine = header[1];
    outputs = all.bounds[part + 1] - all.bounds[part];
    down_panel = ceil_div(inputs, kUpdateStep) * step;
    up_panel = ceil_div(rank, kUpdateStep) * step;
    down = round_up(rank, kUpdatePanel);
    up = down + ceil_div(rank, kUpdatePanel) * down_panel;
    gains = up + ceil_div(outputs, kUpdatePanel) * up_panel;
    offsets = gains + round_up(outputs, kUpdatePanel);
    end = affine ? offsets + round_up(outputs, kUpdatePanel) : gains;
  }
};

// The weights of one input of a step. Integers are read from the top of their words, so they count 65536 times, and
// the scales allow for that.
template <bool Integer>
MIRADA_INLINE Vec weights_of(const int32_t* step, int input) {
  auto line = [&](int index) MIRADA_INLINED { return BitsVec(load(step + index * kUpdatePanel)); };
  if constexpr (!Integer) return Vec(line(input));
  auto nibbles = [&](int index) MIRADA_INLINED { return (line(index) & 0x000f000fu) << (12 - 4 * index); };
  const BitsVec pair = input / 2 < step_lines(true) ? line(input / 2) : nibbles(0) | nibbles(1) | nibbles(2);
  return to_float(IntVec(input % 2 ? pair & 0xffff0000u : pair << 16));
}

// Calls finish(row, sums) for a vector of outputs from `column` on. A row's sums do not depend on the other rows.
// Nothing past `end` is fetched, since that would take a tenth of the time.
template <int Height, bool Integer, class Finish>
MIRADA_INLINE void multiply_columns(Rows<const float> x, const int32_t* matrix, int64_t panel_words, int64_t column,
                                    const int32_t* end, const Finish& finish) {
  constexpr int64_t kStepWords = step_lines(Integer) * kUpdatePanel;
  const int32_t* words = matrix + column / kUpdatePanel * panel_words + column % kUpdatePanel;
  Vec sums[Height][kChains] = {};
  auto step = [&](const auto& input) MIRADA_INLINED {
    if (end - words > kAhead) prefetch(words + kAhead, kStepWords);
#pragma GCC unroll 8
    for (int k = 0; k < kUpdateStep; ++k) {
      const Vec weights = weights_of<Integer>(words, k);
#pragma GCC unroll 8
      for (int row = 0; row < Height; ++row)
        sums[row][k % kChains] = multiply_add(splat(input(row, k)), weights, sums[row][k % kChains]);
    }
    words += kStepWords;
  };
  int64_t first = 0;
  for (; first + kUpdateStep <= x.width; first += kUpdateStep)
    step([&](int row, int k) MIRADA_INLINED { return x[row][first + k]; });
  if (first < x.width)
    step([&](int row, int k) MIRADA_INLINED { return first + k < x.width ? x[row][first + k] : 0.f; });
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row) finish(row, (sums[row][0] + sums[row][1]) + (sums[row][2] + sums[row][3]));
}

template <int Height, bool Integer>
void apply(Rows<const float> x, const Update& update, const int32_t* words, Rows<float> y) {
  prefetch(words, std::min(kAhead, update.end));
  const float* floats = reinterpret_cast<const float*>(words);
  alignas(64) float narrow[Height][kMostRank];
  for (int64_t column = 0; column < update.rank; column += kLanes)
    multiply_columns<Height, Integer>(
        x, words + update.down, update.down_panel, column, words + update.end,
        [&](int row, Vec sum) MIRADA_INLINED { store(narrow[row] + column, sum * load(floats + column)); });
  const Rows<const float> ranks{narrow[0], Height, round_up(update.rank, kUpdateStep), kMostRank};
  for (int64_t column = 0; column < update.outputs; column += kLanes)
    multiply_columns<Height, Integer>(
        ranks, words + update.up, update.up_panel, column, words + update.end, [&](int row, Vec sum) MIRADA_INLINED {
          Vec base = load(y[row] + column, update.outputs - column);
          if (update.affine)
            base = multiply_add(base, load(floats + update.gains + column), load(floats + update.offsets + column));
          store(y[row] + column, base + sum, update.outputs - column);
        });
}

// Returns how many there are. Rows without a slot are in none.
int64_t find_runs(Rows<const int32_t> slots, int64_t rows, Run* runs) {
  int64_t count = 0;
  for (int32_t row = 0; row < rows; ++row) {
    const int32_t slot = *slots[row];
    if (slot < 0) continue;
    if (row > 0 && *slots[row - 1] == slot && runs[count - 1].count < kRunRows)
      ++runs[count - 1].count;
    else
      runs[count++] = {row, 1, slot};
  }
  return count;
}

}  // namespace

void add_low_rank(Pool& pool, Rows<const float> x, LowRanks updates, Rows<const int32_t> slots, Rows<float> y) {
  const int64_t parts = updates.parts, slot_count = updates.headers.count / parts;
  for (int64_t part = 0; part < parts; ++part)
    require(0 <= updates.bounds[part] && updates.bounds[part] < updates.bounds[part + 1] &&
                updates.bounds[part + 1] <= y.width,
            "add_low_rank: the parts must lie within y");
  Run* runs = pool.work.take<Run>(x.count);
  const int64_t count = find_runs(slots, x.count, runs);
  bool any = false;
  for (int64_t task = 0; task < count * parts; ++task) {
    require(runs[task / parts].slot < slot_count, "add_low_rank: there is no such slot");
    const Update update(updates, x.width, runs[task / parts].slot, task % parts);
    require(update.rank >= 0 && update.rank <= kMostRank && update.end <= updates.words.width,
            "add_low_rank: an update must fit its room");
    any |= update.end > 0;
  }
  if (!any) return;
  // A task goes down to the rank and up again by itself, since threads that met in between would lose more time.
  pool.run(count * parts, 1, [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end && !pool.skipping; ++task) {
      const Run run = runs[task / parts];
      const int64_t part = task % parts;
      const Update update(updates, x.width, run.slot, part);
      if (update.end == 0) continue;
      const int32_t* words = updates.words[run.slot * parts + part];
      const Rows<const float> from{x[run.first], run.count, x.width, x.stride};
      const Rows<float> to{y[run.first] + updates.bounds[part], run.count, update.outputs, y.stride};
      with_height<kRunRows>(run.count, [&](auto height) {
        (updates.integer ? apply<height(), true> : apply<height(), false>)(from, update, words, to);
      });
    }
  });
}

}  // namespace MIRADA_ISA
