cmake_minimum_required(VERSION 3.18...3.31)
project(mirada LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER AND UNIX)
  enable_language(CXX)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
else()
  unset(CMAKE_CXX_COMPILER CACHE) # so that the next build looks again
endif()
if(NOT Python_Development.Module_FOUND)
  message(WARNING "The native kernels need GCC or Clang, and Python's headers. Mirada will run slowly without them.")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS csrc/*.cpp)

# One module per instruction set, so that the linker cannot hand one set's inline functions to another.
function(add_kernels isa)
  set(name _kernels_${isa})
  nanobind_add_module(${name} NOMINSIZE ${SOURCES})
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE MIRADA_ISA=${isa} MIRADA_ISA_HEADER="isa/${isa}.h" MIRADA_MODULE_NAME=${name})
  # Only the fused multiply-adds that the source spells out: results must not depend on inlining.
  target_compile_options(${name} PRIVATE -Wall -ffp-contract=off -fno-math-errno ${ARGN})
  # This pass makes GCC keep a second copy of a tile's sums, which then no longer fit the registers.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-pre>)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION mirada/ops/cpu)
endfunction()

add_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  set(AVX512 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_zen ${AVX512})
  # A toolchain from before 2021 cannot assemble these two, and their chips then run the builds above.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm("tilerelease; {vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }]] HAS_AMX_ASM)
  if(HAS_AMX_ASM)
    add_kernels(avx_vnni -mavx2 -mfma)
    add_kernels(amx ${AVX512})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
