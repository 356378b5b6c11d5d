#include "matmul/low_rank.h"

#include <algorithm>

#include "simd/tile.h"

namespace MIRADA_ISA {
namespace {

constexpr int kRunRows = kLanes == 16 ? 6 : 2;  // as many as leave the sums in registers
constexpr int kChains = 4;                      // of sums for each row, so that a lone row does not wait for its own
constexpr int64_t kAhead = 1536;                // words that are fetched before they are read
constexpr int64_t kMostRowsBeside = 8;          // whose updates are so short that they are made beside the product

constexpr int step_lines(bool integer) { return integer ? 3 : kUpdateStep; }

// Neighbouring rows with the same slot, which share one pass over its weights.
struct Run {
  int32_t first, count, slot;
};

// One update, and how many words into it its pieces start.
struct Update {
  const int32_t* words;
  int64_t rank, outputs, down_panel, up_panel, down, up, gains, offsets, end;
  bool affine;

  Update(const LowRanks& all, int64_t inputs, int64_t slot, int64_t part) {
    const int32_t* header = all.headers[slot * all.parts + part];
    const int64_t step = step_lines(all.integer) * kUpdatePanel;
    words = all.words[slot * all.parts + part];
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

  const float* floats() const { return reinterpret_cast<const float*>(words); }
};

// What a thread is about to read: the rest of one update, and then the start of another. Waiting for the first words
// of each, or fetching past its end, would each take a tenth of the time.
struct Reading {
  const int32_t* end;
  const int32_t* next;  // null if nothing follows

  MIRADA_INLINE void fetch_ahead(const int32_t* words, int64_t count) const {
    const int64_t past = kAhead - (end - words);
    if (past < 0)
      prefetch(words + kAhead, count);
    else if (next)
      prefetch(next + past, count);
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
template <int Height, bool Integer, class Finish>
MIRADA_INLINE void multiply_columns(Rows<const float> x, const int32_t* matrix, int64_t panel_words, int64_t column,
                                    Reading reading, const Finish& finish) {
  constexpr int64_t kStepWords = step_lines(Integer) * kUpdatePanel;
  const int32_t* words = matrix + column / kUpdatePanel * panel_words + column % kUpdatePanel;
  Vec sums[Height][kChains] = {};
  auto step = [&](const auto& input) MIRADA_INLINED {
    reading.fetch_ahead(words, kStepWords);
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

// Updates a vector of outputs from `column` on, which `to` points at.
MIRADA_INLINE void add_to(float* to, Vec change, const Update& update, int64_t column) {
  const int64_t count = update.outputs - column;
  Vec base = load(to, count);
  if (update.affine)
    base = multiply_add(base, load(update.floats() + update.gains + column),
                        load(update.floats() + update.offsets + column));
  store(to, base + change, count);
}

// If `adding`, `out` has the product, and else it gets x down up alone.
template <int Height, bool Integer>
void apply(Rows<const float> x, const Update& update, Reading reading, bool adding, Rows<float> out) {
  alignas(64) float narrow[Height][kMostRank];
  for (int64_t column = 0; column < update.rank; column += kLanes)
    multiply_columns<Height, Integer>(
        x, update.words + update.down, update.down_panel, column, reading,
        [&](int row, Vec sum) MIRADA_INLINED { store(narrow[row] + column, sum * load(update.floats() + column)); });
  const Rows<const float> ranks{narrow[0], Height, round_up(update.rank, kUpdateStep), kMostRank};
  for (int64_t column = 0; column < update.outputs; column += kLanes)
    multiply_columns<Height, Integer>(
        ranks, update.words + update.up, update.up_panel, column, reading, [&](int row, Vec sum) MIRADA_INLINED {
          if (adding)
            add_to(out[row] + column, sum, update, column);
          else
            store(out[row] + column, sum, update.outputs - column);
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

// A task is one part of one run. It goes down to the rank and up again by itself, since threads that met in between
// would lose more time than they gained.
struct Tasks {
  Rows<const float> x;
  const LowRanks& all;
  const Run* runs;
  int64_t count;

  Update update(int64_t task) const { return {all, x.width, runs[task / all.parts].slot, task % all.parts}; }

  Rows<float> place(int64_t task, Rows<float> y) const {
    const Run run = runs[task / all.parts];
    const int32_t* bounds = all.bounds + task % all.parts;
    return {y[run.first] + bounds[0], run.count, bounds[1] - bounds[0], y.stride};
  }

  void run(int64_t begin, int64_t end, bool adding, Rows<float> out) const {
    const int32_t* fetched = nullptr;
    for (int64_t task = begin; task < end; ++task) {
      const Update own = update(task);
      if (own.end == 0) continue;
      if (own.words != fetched) prefetch(own.words, std::min(kAhead, own.end));
      fetched = task + 1 < end && update(task + 1).end > 0 ? update(task + 1).words : nullptr;
      const Run run = runs[task / all.parts];
      const Rows<const float> rows{x[run.first], run.count, x.width, x.stride};
      with_height<kRunRows>(run.count, [&](auto height) {
        const auto kernel = all.integer ? apply<height(), true> : apply<height(), false>;
        kernel(rows, own, {own.words + own.end, fetched}, adding, place(task, out));
      });
    }
  }

  void add(int64_t task, Rows<float> changes, Rows<float> y) const {
    const Update own = update(task);
    const Rows<float> from = place(task, changes), to = place(task, y);
    for (int64_t row = 0; row < to.count && own.end > 0; ++row)
      for (int64_t column = 0; column < to.width; column += kLanes)
        add_to(to[row] + column, load(from[row] + column, to.width - column), own, column);
  }
};

// Returns whether any of them has something to do.
bool check(const Tasks& tasks, int64_t outputs) {
  const LowRanks& all = tasks.all;
  for (int64_t part = 0; part < all.parts; ++part)
    require(0 <= all.bounds[part] && all.bounds[part] < all.bounds[part + 1] && all.bounds[part + 1] <= outputs,
            "add_low_rank: the parts must lie within y");
  bool any = false;
  for (int64_t task = 0; task < tasks.count; ++task) {
    require(tasks.runs[task / all.parts].slot < all.headers.count / all.parts, "add_low_rank: there is no such slot");
    const Update update = tasks.update(task);
    require(update.rank >= 0 && update.rank <= kMostRank && update.end <= all.words.width,
            "add_low_rank: an update must fit its room");
    any |= update.end > 0;
  }
  return any;
}

}  // namespace

void add_low_rank(Pool& pool, Rows<const float> x, const std::optional<Matrix>& matrix, LowRanks updates,
                  Rows<const int32_t> slots, Rows<float> y) {
  const bool beside = matrix && x.count <= kMostRowsBeside;
  const int64_t stride = round_up(y.width, kUpdatePanel), room = beside ? x.count * stride : 0;
  float* memory = pool.work.take<float>(room + x.count * sizeof(Run) / sizeof(float));
  Run* runs = reinterpret_cast<Run*>(memory + room);
  const Tasks tasks{x, updates, runs, find_runs(slots, x.count, runs) * updates.parts};
  const bool any = check(tasks, y.width);
  auto multiply = [&] {
    if (matrix) linear(pool, x, {}, *matrix, {Activation::none}, y);
  };
  if (!any) return multiply();

  if (beside) {
    const Rows<float> changes{memory, x.count, y.width, stride};
    const int64_t shares = std::min<int64_t>(pool.threads(), tasks.count);
    auto errand = [&](int share) {
      tasks.run(tasks.count * share / shares, tasks.count * (share + 1) / shares, false, changes);
    };
    pool.run_beside(shares, errand, multiply);
    for (int64_t task = 0; task < tasks.count; ++task) tasks.add(task, changes, y);
  } else {
    multiply();
    pool.run(tasks.count, updates.parts, [&](int64_t begin, int64_t end, int) {
      if (!pool.skipping) tasks.run(begin, end, true, y);
    });
  }
}

}  // namespace MIRADA_ISA
