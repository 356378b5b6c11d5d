// Attention over paged keys and values, for the decoder and for encoders.
//
// Keys are reduced in fixed spans by absolute position. Each span gives a partial result that depends on
// nothing outside it, and partials are merged in order. A query therefore gets the same bits in a prefill,
// in a decode step, and when its spans are spread over threads.
#include "attention/span.h"

namespace MIRADA_ISA {
namespace {

constexpr int64_t kMostQueries = 16 * kTileRows;  // queries that share one pass over a span
constexpr int64_t kMostSpread = 4 << 20;          // floats for partial results that wait to be merged

// The queries of one sequence that read one key head, counted through the head's group and then through rows.
struct Task {
  int64_t first_row, head;
  int64_t first_query, queries;
  int64_t keys_of_first_row;
  const int32_t* blocks;  // null where the pages are consecutive
  int64_t first_page;
  int64_t first_span, spans;
  int64_t first_partial;  // where spans are spread over threads
};

template <class Word>
class Attention {
 public:
  Attention(Heads queries, const Cache& cache, int64_t block_size, float scale, int64_t window, bool causal,
            const int32_t* ahead, Heads out)
      : queries_(queries),
        out_(out),
        pages_(cache),
        group_(queries.heads / cache.heads),
        block_pages_(block_size / kPage),
        width_(pages_.padded + kPage),
        window_(window),
        causal_(causal),
        ahead_(ahead),
        scale_(scale * kLog2E) {}

  void add(int64_t first_row, int64_t rows, int64_t keys_of_first_row, const int32_t* blocks, int64_t first_page) {
    for (int64_t head = 0; head < pages_.heads; ++head)
      for (int64_t first = 0; first < rows * group_; first += kMostQueries) {
        const int64_t count = std::min(kMostQueries, rows * group_ - first);
        Task task{first_row, head, first, count, keys_of_first_row, blocks, first_page, 0, 0, spans_};
        task.first_span = seen_by(task, 0).first / kSpan;
        task.spans = ceil_div(seen_by(task, count - 1).end, kSpan) - task.first_span;
        tasks_.push_back(task);
        spans_ += task.spans;
        tallest_ = std::max(tallest_, count);
      }
  }

  void run(Pool& pool) {
    const int64_t tasks = tasks_.size(), state = tallest_ * width_;
    const int64_t words = round_up(tallest_, kTileRows) * pages_.padded, terms = Span<Word>::term_words(pages_);
    const int64_t own = words + terms + 2 * state + round_up(2 * kMostQueries, kPage);
    // A few long sequences would leave threads idle, so their spans become the tasks.
    const bool spread = tasks < 4 * pool.threads() && spans_ > tasks && spans_ * state <= kMostSpread;
    float* memory = pool.work.take<float>(pool.threads() * own + (spread ? spans_ * state : 0));
    float* partials = memory + pool.threads() * own;
    auto buffers = [&](int thread) {
      float* at = memory + thread * own;
      float* states = at + words + terms;
      return Buffers{reinterpret_cast<Word*>(at), reinterpret_cast<int32_t*>(at + words), states, states + state,
                     reinterpret_cast<QueryFacts*>(states + 2 * state)};
    };
    if (spread)
      pool.run(spans_, 1, [&](int64_t begin, int64_t end, int thread) {
        for (const Task& task : tasks_) {
          const int64_t from = std::max(begin, task.first_partial), to = std::min(end, task.first_partial + task.spans);
          if (from < to) gather(task, buffers(thread));
          for (int64_t i = from; i < to; ++i)
            reduce(task, task.first_span + i - task.first_partial, buffers(thread), partials + i * state);
        }
      });
    pool.run(tasks, spread ? tasks : 1, [&](int64_t begin, int64_t end, int thread) {
      const Buffers mine = buffers(thread);
      for (int64_t i = begin; i < end && !pool.skipping; ++i) {
        const Task& task = tasks_[i];
        if (!spread) gather(task, mine);
        for (int64_t span = 0; span < task.spans; ++span) {
          float* partial = spread ? partials + (task.first_partial + span) * state : span ? mine.partial : mine.total;
          if (!spread) reduce(task, task.first_span + span, mine, partial);
          if (span) merge(task, partial, mine.total);
          if (!span && spread) std::copy_n(partial, task.queries * width_, mine.total);
        }
        finish(task, mine.total);
      }
    });
  }

 private:
  // A row of `partial` or `total` is the weighted values, then the largest score and the sum of weights.
  struct Buffers {
    Word* queries;
    int32_t* value_terms;
    float *partial, *total;
    QueryFacts* facts;
  };

  // In the whole sequence. Neither bound falls from one query to the next.
  Seen seen_by(const Task& task, int64_t query) const {
    const int64_t row = causal_ ? (task.first_query + query) / group_ : 0, end = task.keys_of_first_row + row;
    return {window_ ? std::max<int64_t>(0, end - window_) : 0, ahead_ ? end + ahead_[task.first_row + row] : end};
  }

  float* row_of(const Heads& heads, const Task& task, int64_t query) const {
    query += task.first_query;
    return heads.at(task.first_row + query / group_, task.head * group_ + query % group_);
  }

  void gather(const Task& task, const Buffers& buffers) const {
    const int64_t depth = pages_.padded / pages_.kPacked;
    for (int64_t query = 0; query < task.queries; ++query) {
      prefetch(row_of(queries_, task, query + kTileRows), pages_.dim);
      alignas(64) Word words[kMostDim + kLanes];
      QueryFacts& facts = buffers.facts[query];
      facts.scale = scale_ * pages_.spell(row_of(queries_, task, query), words);
      Word* to = buffers.queries + query / kTileRows * kTileRows * depth + query % kTileRows * kOctet;
      for (int64_t d = 0; d < depth; d += kOctet) std::memcpy(to + query_place(d), words + d, kOctet * sizeof(Word));
      if constexpr (kWinograd && std::is_integral_v<Word>) {
        IntVec terms{};
        for (int64_t d = 0; d < depth; d += kLanes) terms = add_row_terms(load(words + d), terms);
        facts.term = sum_of(BitsVec(terms));
      }
    }
  }

  void reduce(const Task& task, int64_t index, const Buffers& buffers, float* partial) const {
    auto here = [&](int64_t query) {
      const Seen seen = seen_by(task, query);
      auto within = [&](int64_t key) { return std::clamp<int64_t>(key - index * kSpan, 0, kSpan); };
      return Seen{within(seen.first), within(seen.end)};
    };
    auto page_at = [&](int64_t page) {
      page += index * (kSpan / kPage);
      if (!task.blocks) return pages_.at(task.first_page + page, task.head);
      return pages_.at(task.blocks[page / block_pages_] * block_pages_ + page % block_pages_, task.head);
    };
    Span<Word> span(pages_, {here(0).first, here(task.queries - 1).end}, page_at, buffers.value_terms);
    for (int64_t first = 0; first < task.queries; first += kTileRows)
      with_height(task.queries - first, [&](auto rows) {
        span.template attend<rows()>(
            buffers.queries + first * (pages_.padded / pages_.kPacked), buffers.facts + first,
            [&](int r) { return here(first + r); }, partial + first * width_, width_);
      });
  }

  // A partial that saw no key has the lowest top and no weight, and changes no bit.
  void merge(const Task& task, const float* partial, float* total) const {
    const int64_t padded = pages_.padded;
    for (int64_t query = 0; query < task.queries; ++query, partial += width_, total += width_) {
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
      prefetch(row_of(out_, task, query + kTileRows), pages_.dim);
      float* to = row_of(out_, task, query);
      const float share = 1.f / total[pages_.padded + 1];
      for (int64_t d = 0; d < pages_.dim; d += kLanes) store(to + d, load(total + d) * share, pages_.dim - d);
    }
  }

  const Heads queries_, out_;
  const Pages<Word> pages_;
  const int64_t group_, block_pages_, width_, window_;
  const bool causal_;
  const int32_t* const ahead_;
  const float scale_;
  std::vector<Task> tasks_;
  int64_t spans_ = 0, tallest_ = 0;
};

void check_starts(const int32_t* starts, int64_t count, int64_t rows) {
  require(starts[0] == 0 && starts[count] == rows && std::is_sorted(starts, starts + count + 1),
          "attention: starts must rise from 0 to the number of rows");
}

void check_ahead(const int32_t* ahead, int64_t rows) {
  for (int64_t row = 0, last = 0; row < rows; last = row + ahead[row], ++row)
    require(row + ahead[row] >= std::max(row, last) && row + ahead[row] < rows,
            "paged_attention: a row must see as far as the one before it, and no further than its sequence's last");
}

}  // namespace

void store_kv(Pool& pool, Heads keys, Heads values, const int32_t* slots, const Cache& cache) {
  for (int64_t row = 0; row < keys.rows; ++row)
    require(slots[row] >= 0 && slots[row] < cache.pages * kPage, "store_kv: slot outside the cache");
  with_word(cache.integer, [&](auto word) {
    const Pages<decltype(word)> pages(cache);
    // Neighbouring tokens share words, so the pages are dealt out to the tasks.
    const int64_t tasks = std::min<int64_t>(pool.threads(), ceil_div(keys.rows, row_grain(4 * keys.heads * keys.dim)));
    pool.run(tasks, 1, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = 0; row < keys.rows; ++row)
        if (const int64_t task = slots[row] / kPage % tasks; task >= begin && task < end)
          for (int64_t head = 0; head < keys.heads; ++head)
            pages.put(slots[row], head, keys.at(row, head), values.at(row, head));
    });
  });
}

void paged_attention(Pool& pool, Heads queries, const Cache& cache, const Sequences& sequences, float scale,
                     int64_t window, Heads out) {
  check_starts(sequences.starts, sequences.blocks.count, queries.rows);
  const int64_t cache_blocks = cache.pages * kPage / sequences.block_size;
  with_word(cache.integer, [&](auto word) {
    Attention<decltype(word)> job(queries, cache, sequences.block_size, scale, window, sequences.causal,
                                  sequences.ahead, out);
    for (int64_t s = 0; s < sequences.blocks.count; ++s) {
      const int64_t rows = sequences.starts[s + 1] - sequences.starts[s], length = sequences.lengths[s];
      if (rows == 0) continue;
      const int64_t used = ceil_div(length, sequences.block_size);
      const int64_t first_keys = sequences.causal ? length - rows + 1 : length;
      require(first_keys > 0 && used <= sequences.blocks.width,
              "paged_attention: a length does not fit its rows or blocks");
      for (int64_t i = 0; i < used; ++i)
        require(sequences.blocks[s][i] >= 0 && sequences.blocks[s][i] < cache_blocks,
                "paged_attention: block outside the cache");
      if (sequences.ahead) check_ahead(sequences.ahead + sequences.starts[s], rows);
      job.add(sequences.starts[s], rows, first_keys, sequences.blocks[s], 0);
    }
    job.run(pool);
  });
}

void attention(Pool& pool, Heads queries, Heads keys, Heads values, const int32_t* starts, int64_t segments,
               float scale, bool integer, Heads out) {
  check_starts(starts, segments, queries.rows);
  std::vector<int64_t> first_pages(segments + 1);
  for (int64_t s = 0; s < segments; ++s)
    first_pages[s + 1] = first_pages[s] + ceil_div(starts[s + 1] - starts[s], kPage);
  const int64_t count = first_pages[segments];
  const Cache cache{pool.operands.take<float>(count * keys.heads * Cache::lines(keys.dim, integer) * kPage), count,
                    keys.heads, keys.dim, integer};
  with_word(integer, [&](auto word) {
    const Pages<decltype(word)> pages(cache);
    pool.run(count, 1, [&](int64_t begin, int64_t end, int) {
      for (int64_t page = begin; page < end; ++page) {
        const int64_t s = std::upper_bound(first_pages.begin(), first_pages.end(), page) - first_pages.begin() - 1;
        const int64_t first = starts[s] + (page - first_pages[s]) * kPage,
                      rows = std::min<int64_t>(kPage, starts[s + 1] - first);
        for (int64_t head = 0; head < keys.heads; ++head) {
          std::fill_n(pages.at(page, head), Cache::lines(keys.dim, integer) * kPage, 0);
          for (int64_t i = 0; i < rows; ++i) {
            prefetch(keys.at(first + i, head + 1), keys.dim);
            prefetch(values.at(first + i, head + 1), keys.dim);
            pages.put(page * kPage + i, head, keys.at(first + i, head), values.at(first + i, head));
          }
        }
      }
    });
    Attention<decltype(word)> job(queries, cache, kPage, scale, 0, false, nullptr, out);
    for (int64_t s = 0; s < segments; ++s)
      job.add(starts[s], starts[s + 1] - starts[s], starts[s + 1] - starts[s], nullptr, first_pages[s]);
    job.run(pool);
  });
}

}  // namespace MIRADA_ISA
