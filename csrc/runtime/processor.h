// Which builds of the kernels this processor can run. Only the generic build may be asked.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace MIRADA_ISA {

#if defined(__x86_64__)

// Older compilers have no names for these features, so they are read from the bits of CPUID's leaf 7.
inline bool has_avx_vnni() {
  unsigned eax = 0, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

// Linux lets a process use the tile registers only once it has asked. An old kernel or a sandbox refuses.
inline bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kTileAndInt8 = 3 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#endif

// Fastest first.
inline std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (may_use_amx()) names.push_back("amx");
    if (__builtin_cpu_is("amd")) names.push_back("avx512_zen");
    names.push_back("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (has_avx_vnni()) names.push_back("avx_vnni");
    names.push_back("avx2");
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  names.push_back("neon");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon");
#endif
  names.push_back("generic");
  return names;
}

}  // namespace MIRADA_ISA
