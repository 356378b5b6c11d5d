// Attention over paged keys and values, for the decoder and for encoders.
//
// Keys are reduced in fixed spans by absolute position. Each span gives a partial result that depends on
// nothing outside it, and partials are merged in order. A query therefore gets the same bits in a prefill,
// in a decode step, and when its spans are spread over threads.
#include <algorithm>
#include <cmath>
#include <limits>

#include "functions.h"
#include "tile.h"

namespace MIRADA_ISA {
namespace {

constexpr int64_t kSpan = 256;                   // keys in one partial result
constexpr int64_t kMostQueries = 8 * kTileRows;  // queries that share one pass over a span
constexpr int64_t kMostSpread = 4 << 20;         // floats for partial results that wait to be merged
constexpr int64_t kScoreStride = kSpan + kPanel;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// In a page, keys are [dim, 16 tokens] and values are [dim / 16, 16 tokens, 16], so that both read as panels.
template <class T>
struct Pages {
  T* data;
  int64_t count, heads, dim, padded;
  explicit Pages(const Cache& cache)
      : data(static_cast<T*>(cache.data)),
        count(cache.pages),
        heads(cache.heads),
        dim(cache.dim),
        padded(round_up(dim, kPanel)) {}
  T* keys(int64_t page, int64_t head) const { return data + (head * count + page) * 2 * padded * kPanel; }
  int64_t to_values() const { return padded * kPanel; }

  void put(int64_t slot, int64_t head, const float* key, const float* value) const {
    T* to = keys(slot / kPanel, head);
    const int64_t token = slot % kPanel;
    for (int64_t d = 0; d < padded; d += kLanes) {
      T lanes[kLanes];
      store(lanes, load(key + d, dim - d));
      for (int i = 0; i < kLanes; ++i) to[(d + i) * kPanel + token] = lanes[i];
      store(to + to_values() + (d / kPanel * kPanel + token) * kPanel + d % kPanel, load(value + d, dim - d));
    }
  }
};

// The queries of one sequence that read one key head, counted through the head's group and then through rows.
struct Task {
  int64_t first_row, head;
  int64_t first_query, queries;
  int64_t keys_of_first_row;
  const int32_t* blocks;  // null where the pages are consecutive and nothing is masked
  int64_t first_page;
  int64_t first_partial;  // where spans are spread over threads
};

template <class T>
class Attention {
 public:
  Attention(Heads queries, const Cache& cache, int64_t block_size, float scale, Heads out)
      : queries_(queries),
        out_(out),
        pages_(cache),
        group_(queries.heads / cache.heads),
        block_pages_(block_size / kPanel),
        width_(pages_.padded + kPanel),
        scale_(scale * kLog2E) {}

  void add(int64_t first_row, int64_t rows, int64_t keys_of_first_row, const int32_t* blocks, int64_t first_page) {
    for (int64_t head = 0; head < pages_.heads; ++head)
      for (int64_t first = 0; first < rows * group_; first += kMostQueries) {
        const int64_t count = std::min(kMostQueries, rows * group_ - first);
        tasks_.push_back({first_row, head, first, count, keys_of_first_row, blocks, first_page, spans_});
        spans_ += spans(tasks_.back());
        tallest_ = std::max(tallest_, count);
      }
  }

  void run(Pool& pool) {
    const int64_t tasks = tasks_.size(), state = tallest_ * width_, own = kTileRows * kScoreStride + 3 * state;
    // A few long sequences would leave threads idle, so their spans become the tasks.
    const bool spread = tasks < 4 * pool.threads() && spans_ > tasks && spans_ * state <= kMostSpread;
    float* memory = pool.work.take<float>(pool.threads() * own + (spread ? spans_ * state : 0));
    float* partials = memory + pool.threads() * own;
    auto buffers = [&](int thread) {
      float* at = memory + thread * own;
      return Buffers{at, at + state, at + 2 * state, at + 3 * state};
    };
    if (spread)
      pool.run(spans_, 1, [&](int64_t begin, int64_t end, int thread) {
        for (const Task& task : tasks_) {
          const int64_t from = std::max(begin, task.first_partial),
                        to = std::min(end, task.first_partial + spans(task));
          if (from < to) gather(task, buffers(thread).queries);
          for (int64_t i = from; i < to; ++i)
            reduce(task, i - task.first_partial, buffers(thread), partials + i * state);
        }
      });
    pool.run(tasks, spread ? tasks : 1, [&](int64_t begin, int64_t end, int thread) {
      const Buffers mine = buffers(thread);
      for (int64_t i = begin; i < end && !pool.skipping; ++i) {
        const Task& task = tasks_[i];
        if (!spread) gather(task, mine.queries);
        for (int64_t span = 0; span < spans(task); ++span) {
          float* partial = spread ? partials + (task.first_partial + span) * state : mine.partial;
          if (!spread) reduce(task, span, mine, partial);
          merge(task, span, partial, mine.total);
        }
        finish(task, mine.total);
      }
    });
  }

 private:
  // A row of `partial` or `total` is the weighted values, then the largest score and the sum of weights.
  struct Buffers {
    float *queries, *partial, *total, *scores;
  };

  int64_t visible(const Task& task, int64_t query) const {
    return task.keys_of_first_row + (task.blocks ? (task.first_query + query) / group_ : 0);
  }
  int64_t spans(const Task& task) const { return ceil_div(visible(task, task.queries - 1), kSpan); }
  float* row_of(const Heads& heads, const Task& task, int64_t query) const {
    query += task.first_query;
    return heads.at(task.first_row + query / group_, task.head * group_ + query % group_);
  }

  void gather(const Task& task, float* to) const {
    for (int64_t query = 0; query < task.queries; ++query) {
      const float* from = row_of(queries_, task, query);
      for (int64_t d = 0; d < pages_.dim; d += kLanes)
        store(to + query * width_ + d, load(from + d, pages_.dim - d) * scale_);
    }
  }

  void reduce(const Task& task, int64_t span, const Buffers& buffers, float* partial) const {
    auto keys_for = [&](int64_t query) { return std::clamp<int64_t>(visible(task, query) - span * kSpan, 0, kSpan); };
    const T* pages[kSpan / kPanel + 1];
    const int64_t count = ceil_div(keys_for(task.queries - 1), kPanel);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t page = span * (kSpan / kPanel) + i;
      pages[i] = pages_.keys(
          task.blocks ? task.blocks[page / block_pages_] * block_pages_ + page % block_pages_ : task.first_page + page,
          task.head);
    }
    pages[count] = pages[0];  // what the last page prefetches
    for (int64_t first = 0; first < task.queries; first += kTileRows) {
      const int64_t height = std::min<int64_t>(kTileRows, task.queries - first), keys = keys_for(first + height - 1);
      with_height(height, [&](auto rows) {
        if (first == 0)
          score<rows(), true>(buffers.queries, pages, keys, buffers.scores);
        else
          score<rows(), false>(buffers.queries + first * width_, pages, keys, buffers.scores);
        for (int64_t r = 0; r < height; ++r)
          soften(buffers.scores + r * kScoreStride, keys_for(first + r), keys,
                 partial + (first + r) * width_ + pages_.padded);
        weigh<rows()>(buffers.scores, pages, keys, partial + first * width_);
      });
    }
  }

  // The first tile to read a span finds it in memory, so it fetches the values and the next keys as it goes.
  template <int Height, bool Cold>
  __attribute__((noinline)) void score(const float* queries, const T* const* pages, int64_t keys, float* scores) const {
    const int64_t dim = pages_.dim, stride = width_, to_values = pages_.to_values();
    for (int64_t page = 0; page * kPanel < keys; ++page) {
      Tile<Height, Vec> tile;
      const T *panel = pages[page], *next = pages[page + 1];
#pragma GCC unroll 4
      for (int64_t d = 0; d < dim; ++d) {
        if constexpr (Cold) {
          __builtin_prefetch(panel + to_values + d * kPanel);
          __builtin_prefetch(next + d * kPanel);
        }
        tile.add(queries + d, stride, panel + d * kPanel);
      }
      tile.save(scores + page * kPanel, kScoreStride);
    }
  }

  // Turns the first `own` scores into weights and the rest, up to `keys`, into zeros.
  static void soften(float* scores, int64_t own, int64_t keys, float* top_and_sum) {
    const int64_t end = round_up(keys, kPanel);
    std::fill(scores + own, scores + end, kMinusInfinity);
    Vec tops[kPanelVecs], sums{};
    std::fill_n(tops, kPanelVecs, splat(std::numeric_limits<float>::lowest()));
    for (int64_t i = 0; i < end; i += kPanel)
      for (int v = 0; v < kPanelVecs; ++v) tops[v] = max(load(scores + i + v * kLanes), tops[v]);
    for (int v = 1; v < kPanelVecs; ++v) tops[0] = max(tops[0], tops[v]);
    const float top = max_of(tops[0]);
    for (int64_t i = 0; i < end; i += kLanes) {
      const Vec weights = exp2(load(scores + i) - top);
      store(scores + i, weights);
      sums += weights;
    }
    top_and_sum[0] = top;
    top_and_sum[1] = sum_of(sums);
  }

  // Reads no value past `keys`: the rest of the page may hold anything.
  template <int Height>
  __attribute__((noinline)) void weigh(const float* weights, const T* const* pages, int64_t keys,
                                       float* partial) const {
    for (int64_t column = 0; column < pages_.padded; column += kPanel) {
      Tile<Height, Vec> tile;
      const int64_t offset = pages_.to_values() + column * kPanel;
      int64_t key = 0;
      for (; key + kPanel <= keys; key += kPanel) {
        const T* panel = pages[key / kPanel] + offset;
#pragma GCC unroll 4
        for (int i = 0; i < kPanel; ++i) tile.add(weights + key + i, kScoreStride, panel + i * kPanel);
      }
      for (; key < keys; ++key)
        tile.add(weights + key, kScoreStride, pages[key / kPanel] + offset + key % kPanel * kPanel);
      tile.save(partial + column, width_);
    }
  }

  void merge(const Task& task, int64_t span, const float* partial, float* total) const {
    const int64_t padded = pages_.padded;
    if (span == 0) return void(std::copy_n(partial, task.queries * width_, total));
    for (int64_t query = 0; query < task.queries; ++query, partial += width_, total += width_) {
      if (visible(task, query) <= span * kSpan) continue;
      const float top = std::max(total[padded], partial[padded]);
      const Vec kept = exp2(splat(total[padded] - top)), added = exp2(splat(partial[padded] - top));
      for (int64_t d = 0; d < padded; d += kLanes)
        store(total + d, multiply_add(load(partial + d), added, load(total + d) * kept));
      total[padded] = top;
      total[padded + 1] = total[padded + 1] * kept[0] + partial[padded + 1] * added[0];
    }
  }

  void finish(const Task& task, const float* total) const {
    for (int64_t query = 0; query < task.queries; ++query, total += width_) {
      float* to = row_of(out_, task, query);
      const float share = 1.f / total[pages_.padded + 1];
      for (int64_t d = 0; d < pages_.dim; d += kLanes) store(to + d, load(total + d) * share, pages_.dim - d);
    }
  }

  const Heads queries_, out_;
  const Pages<T> pages_;
  const int64_t group_, block_pages_, width_;
  const float scale_;
  std::vector<Task> tasks_;
  int64_t spans_ = 0, tallest_ = 0;
};

template <class Body>
void with_element(const Cache& cache, const Body& body) {
  cache.half ? body(Half{}) : body(float{});
}

void check_starts(const int32_t* starts, int64_t count, int64_t rows) {
  require(starts[0] == 0 && starts[count] == rows && std::is_sorted(starts, starts + count + 1),
          "attention: starts must rise from 0 to the number of rows");
}

}  // namespace

void store_kv(Pool& pool, Heads keys, Heads values, const int32_t* slots, const Cache& cache) {
  for (int64_t row = 0; row < keys.rows; ++row)
    require(slots[row] >= 0 && slots[row] < cache.pages * kPanel, "store_kv: slot outside the cache");
  with_element(cache, [&](auto element) {
    const Pages<decltype(element)> pages(cache);
    pool.run(keys.rows, 2 * kPanel, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row)
        for (int64_t head = 0; head < keys.heads; ++head)
          pages.put(slots[row], head, keys.at(row, head), values.at(row, head));
    });
  });
}

void paged_attention(Pool& pool, Heads queries, const Cache& cache, const Sequences& sequences, float scale,
                     Heads out) {
  check_starts(sequences.starts, sequences.blocks.count, queries.rows);
  const int64_t cache_blocks = cache.pages * kPanel / sequences.block_size;
  with_element(cache, [&](auto element) {
    Attention<decltype(element)> job(queries, cache, sequences.block_size, scale, out);
    for (int64_t s = 0; s < sequences.blocks.count; ++s) {
      const int64_t rows = sequences.starts[s + 1] - sequences.starts[s], length = sequences.lengths[s];
      if (rows == 0) continue;
      const int64_t used = ceil_div(length, sequences.block_size);
      require(length >= rows && used <= sequences.blocks.width,
              "paged_attention: a length does not fit its rows or blocks");
      for (int64_t i = 0; i < used; ++i)
        require(sequences.blocks[s][i] >= 0 && sequences.blocks[s][i] < cache_blocks,
                "paged_attention: block outside the cache");
      job.add(sequences.starts[s], rows, length - rows + 1, sequences.blocks[s], 0);
    }
    job.run(pool);
  });
}

void attention(Pool& pool, Heads queries, Heads keys, Heads values, const int32_t* starts, int64_t segments,
               float scale, Heads out) {
  check_starts(starts, segments, queries.rows);
  std::vector<int64_t> first_pages(segments + 1);
  for (int64_t s = 0; s < segments; ++s)
    first_pages[s + 1] = first_pages[s] + ceil_div(starts[s + 1] - starts[s], kPanel);
  const int64_t count = first_pages[segments];
  const Cache cache{pool.operands.take<float>(count * keys.heads * 2 * round_up(keys.dim, kPanel) * kPanel), count,
                    keys.heads, keys.dim, false};
  const Pages<float> pages(cache);
  pool.run(count, 1, [&](int64_t begin, int64_t end, int) {
    for (int64_t page = begin; page < end; ++page) {
      const int64_t s = std::upper_bound(first_pages.begin(), first_pages.end(), page) - first_pages.begin() - 1;
      const int64_t first = starts[s] + (page - first_pages[s]) * kPanel,
                    rows = std::min<int64_t>(kPanel, starts[s + 1] - first);
      for (int64_t head = 0; head < keys.heads; ++head) {
        if (rows < kPanel) std::fill_n(pages.keys(page, head), pages.to_values(), 0.f);
        for (int64_t i = 0; i < rows; ++i)
          pages.put(page * kPanel + i, head, keys.at(first + i, head), values.at(first + i, head));
      }
    }
  });
  Attention<float> job(queries, cache, kPanel, scale, out);
  for (int64_t s = 0; s < segments; ++s)
    job.add(starts[s], starts[s + 1] - starts[s], starts[s + 1] - starts[s], nullptr, first_pages[s]);
  job.run(pool);
}

}  // namespace MIRADA_ISA
