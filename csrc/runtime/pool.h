// The threads that the kernels run on, and their scratch memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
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

// Each thread starts on its own share of a job and then takes from the ends of the others'. A share is one long run
// through memory, and mostly the same rows from job to job, which matters where cores do not share a cache.
//
// The caller works too, and waits only for tasks that were started, never for a thread to turn up.
// So a worker that is asleep, or whose core is taken, costs its share and no more.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return shares_.size(); }

  // Runs body(begin, end, thread) over [0, tasks), in ranges of about `grain` or more. The body must not throw.
  template <class Body>
  void run(int64_t tasks, int64_t grain, const Body& body) {
    if (tasks <= 0) return;
    if (tasks <= grain || threads() == 1 || tasks > UINT32_MAX) return body(0, tasks, 0);
    share_out(tasks, grain, &body, [](const void* f, int64_t begin, int64_t end, int thread) {
      (*static_cast<const Body*>(f))(begin, end, thread);
    });
  }

  // Runs work() here, and errand(share) once for each of so many shares, at most one for each thread. A thread does its
  // share when it first joins a job of that work, so a short errand costs the threads no meeting of its own. The
  // errand must not throw.
  template <class Errand, class Work>
  void run_beside(int shares, const Errand& errand, const Work& work) {
    const std::function<void(int)> call = std::cref(errand);
    for (int share = 0; share < shares; ++share) shares_[share].errand = &call;
    try {
      work();
    } catch (...) {  // as when its scratch memory cannot grow; the next job must not find these errands
      for (Share& share : shares_) share.errand = nullptr;
      throw;
    }
    for (int share = 0; share < shares; ++share) run_errand(share);
  }

  // While it is set, the long kernels leave their remaining tasks undone. Any thread may set it.
  std::atomic<bool> skipping{false};

  Scratch operands;  // inputs rearranged for one kernel call
  Scratch spare;     // each thread's sums and widened weights, in a product
  Scratch work;      // intermediate results of one kernel call

 private:
  using Call = void (*)(const void*, int64_t, int64_t, int);

  struct alignas(128) Share {
    std::atomic<uint64_t> unclaimed{0};  // the first task in the high half, and their number in the low one
    std::atomic<uint32_t> grain{1};
    const void* body = nullptr;
    Call call = nullptr;
    const std::function<void(int)>* errand = nullptr;
    bool has_tasks() const { return uint32_t(unclaimed.load()); }
  };

  void share_out(int64_t tasks, int64_t grain, const void* body, Call call);
  void run_errand(int thread);
  int64_t take_range(int owner, int thread);
  void work_on(int thread, int shares);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace MIRADA_ISA
