#include "pool.h"

#include <algorithm>
#include <chrono>

namespace MIRADA_ISA {
namespace {

// Longer than the gap between two kernels of a step, shorter than anything a person would call idle.
constexpr std::chrono::microseconds kSpin{200};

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

}  // namespace

Pool::Pool(int threads) : threads_(threads) {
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

void Pool::share(int64_t tasks, int64_t grain) {
  tasks_ = tasks;
  grain_.store(std::max<int64_t>(grain, 1), std::memory_order_relaxed);
  unfinished_.store(tasks, std::memory_order_relaxed);
  unclaimed_.store(tasks);
  if (sleepers_.load()) {
    { std::lock_guard lock(mutex_); }  // a worker that has counted itself is now waiting
    wake_.notify_all();
  }
  while (take_range(0)) {
  }
  while (!spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) std::this_thread::yield();
}

// Ranges shrink as the work runs out: long ones stream memory well, short ones let all threads end together.
bool Pool::take_range(int thread) {
  int64_t left = unclaimed_.load(std::memory_order_relaxed), count;
  do {
    if (left == 0) return false;
    count = std::min(left, std::max(grain_.load(std::memory_order_relaxed), left / (2 * threads_)));
  } while (!unclaimed_.compare_exchange_weak(left, left - count, std::memory_order_acquire));
  // The job cannot change while this range is unfinished, so its fields are safe to read from here on.
  call_(body_, tasks_ - left, tasks_ - left + count, thread);
  unfinished_.fetch_sub(count, std::memory_order_release);
  return true;
}

void Pool::serve(int thread) {
  for (;;) {
    if (spin_until([this] { return unclaimed_.load(std::memory_order_relaxed) > 0; })) {
      take_range(thread);
      continue;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!stopping_ && unclaimed_.load() == 0) wake_.wait(lock);
    --sleepers_;
    if (stopping_) return;
  }
}

}  // namespace MIRADA_ISA
