// The threads that the kernels run on, and their scratch memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace MIRADA_ISA {

// Memory that grows to the largest size asked for and is then reused. Growing discards the contents.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > size_) {
      lines_.reset(new Line[lines]);
      size_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t size_ = 0;
};

// The caller works too, and waits only for tasks that were started, never for a thread to turn up.
// So a worker that is asleep, or whose core is taken, costs its share and no more.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Runs body(begin, end, thread) over [0, tasks), in ranges of at least `grain`. The body must not throw.
  template <class Body>
  void run(int64_t tasks, int64_t grain, const Body& body) {
    if (tasks <= 0) return;
    if (tasks <= grain || threads_ == 1) return body(0, tasks, 0);
    body_ = &body;
    call_ = [](const void* f, int64_t begin, int64_t end, int thread) {
      (*static_cast<const Body*>(f))(begin, end, thread);
    };
    share(tasks, grain);
  }

  // While it is set, the long kernels leave their remaining tasks undone. Any thread may set it.
  std::atomic<bool> skipping{false};

  Scratch operands;  // inputs rearranged for one kernel call
  Scratch spare;     // panels of weights, widened
  Scratch work;      // intermediate results of one kernel call

 private:
  void share(int64_t tasks, int64_t grain);
  bool take_range(int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t, int64_t, int) = nullptr;
  int64_t tasks_ = 0;
  std::atomic<int64_t> grain_{1};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace MIRADA_ISA
