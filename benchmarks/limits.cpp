// What the chip allows: prints 16-bit and 8-bit operations a second in registers, and bytes a second from memory.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "simd.h"

using namespace MIRADA_ISA;

constexpr int64_t kSteps = 40'000'000, kSums = 12, kBytes = 1 << 30, kStreams = 4;
volatile int32_t unknown;

template <class Work>
double seconds(int threads, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> all;
  for (int thread = 0; thread < threads; ++thread) all.emplace_back(work, thread);
  for (auto& thread : all) thread.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <bool Bytes>
void multiply(int) {
  IntVec sums[kSums];
  for (auto& sum : sums) sum = IntVec{} + unknown;
  const IntVec a = IntVec{} + unknown, b = IntVec{} + unknown;
  for (int64_t step = 0; step < kSteps; ++step)
#pragma GCC unroll 16
    for (auto& sum : sums) sum = Bytes ? add_byte_products(a, b, sum) : multiply_add(a, b, sum);
  for (auto& sum : sums) unknown = sum[0];
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  const int64_t length = kBytes / threads / kStreams - 1000 * 64;  // so that streams do not share cache sets
  auto stream = [&](int thread) {
    IntVec sum{};
    for (int pass = 0; pass < 4; ++pass)
      for (int64_t at = 0; at < length; at += 64)  // one load brings in a whole line
#pragma GCC unroll 4
        for (int s = 0; s < kStreams; ++s) sum += read<IntVec>(memory + (thread * kStreams + s) * length + at);
    unknown = sum[0];
  };
  const double lanes = 2.0 * threads * kSteps * kSums * kLanes;
  std::printf("%g %g %g\n", 2 * lanes / seconds(threads, multiply<false>), 4 * lanes / seconds(threads, multiply<true>),
              4 * length * threads * kStreams / seconds(threads, stream));
}
