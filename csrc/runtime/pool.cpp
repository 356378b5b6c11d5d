#include "runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace MIRADA_ISA {
namespace {

constexpr std::chrono::microseconds kSpin{200};  // longer than the gap between two kernels of a step
// Longer than the gap between two steps, and shorter than anything a person would call idle.
constexpr std::chrono::microseconds kLinger{2000};
constexpr int kNeighbours = 4;  // the shares that a worker looks at, its own included; the caller looks at all

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Ready>
bool spin_until(const Ready& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Waking from sleep would cost every step. Yielding leaves the core to the server's thread, if that wants it.
template <class Ready>
bool linger_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kLinger;
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::share_out(int64_t tasks, int64_t grain, const void* body, Call call) {
  const int64_t count = std::min<int64_t>(threads(), (tasks + grain - 1) / grain);
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int64_t thread = count - 1; thread >= 0; --thread) {
    const uint64_t begin = tasks * thread / count, end = tasks * (thread + 1) / count;
    Share& share = shares_[thread];
    share.body = body, share.call = call;
    share.grain.store(grain, std::memory_order_relaxed);
    share.unclaimed.store(begin << 32 | (end - begin), std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleepers_.load()) {
    { std::lock_guard lock(mutex_); }  // a worker that has counted itself is now waiting
    wake_.notify_all();
  }
  work_on(0, threads());
  while (!spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) std::this_thread::yield();
}

void Pool::run_errand(int thread) {
  if (shares_[thread].errand) (*std::exchange(shares_[thread].errand, nullptr))(thread);
}

// Returns how many tasks it ran. Ranges shrink as a share runs out, so that all threads end together.
int64_t Pool::take_range(int owner, int thread) {
  Share& share = shares_[owner];
  uint64_t seen = share.unclaimed.load(std::memory_order_relaxed), left, count;
  do {
    if ((left = uint32_t(seen)) == 0) return 0;
    count = std::min(left, std::max<uint64_t>(share.grain.load(std::memory_order_relaxed), left / 4));
  } while (!share.unclaimed.compare_exchange_weak(seen, seen - count + (owner == thread ? count << 32 : 0),
                                                  std::memory_order_acquire));
  // The job cannot change while this range is unfinished, so its fields are safe to read from here on.
  const int64_t begin = (seen >> 32) + (owner == thread ? 0 : left - count);
  run_errand(thread);
  share.call(share.body, begin, begin + count, thread);
  return count;
}

void Pool::work_on(int thread, int shares) {
  int64_t done = 0;
  for (int i = 0; i < shares; ++i)
    while (const int64_t count = take_range((thread + i) % threads(), thread)) done += count;
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  const Share& own = shares_[thread];
  auto has_tasks = [&] { return own.has_tasks(); };
  for (;;) {
    if (spin_until(has_tasks)) {
      do work_on(thread, std::min(kNeighbours, threads()));
      while (spin_until(has_tasks) || linger_until(has_tasks));
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!stopping_ && !own.has_tasks()) wake_.wait(lock);
    --sleepers_;
    if (stopping_) return;
  }
}

}  // namespace MIRADA_ISA
