#include "runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <exception>

namespace ehat {

std::vector<std::pair<const char*, const Kernels*>> instruction_sets() {
#if defined(__x86_64__)
  std::vector<std::pair<const char*, const Kernels*>> sets;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16"))
    sets.emplace_back("avx512_bf16", &kAvx512Bf16Kernels);
  if (avx512) sets.emplace_back("avx512", &kAvx512Kernels);
  if (avx2) sets.emplace_back("avx2", &kAvx2Kernels);
  sets.emplace_back("sse2", &kBaselineKernels);
  return sets;
#elif defined(__aarch64__)
  return {{"neon", &kBaselineKernels}};
#else
  return {{"portable", &kBaselineKernels}};
#endif
}

void parallel_for(Index count, [[maybe_unused]] int threads,
                  const std::function<void(Index)>& task) {
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1 && threads > 1)
  for (Index i = 0; i < count; ++i) {
    try {
      task(i);
    } catch (...) {
#pragma omp critical(ehat_failure)
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

float* scratch(Index floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  const auto needed = static_cast<std::size_t>(ceil_div(floats, 16));
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<float*>(lines.data());
}

void prefer_huge_pages([[maybe_unused]] const Matrix& out) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  const Index start = reinterpret_cast<std::intptr_t>(out.data);
  const Index end = start + out.rows * out.row_stride * size_of(out.dtype);
  const Index first = round_up(start, kHugePage), last = end / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

Index l2_cache_bytes() {
  constexpr Index kTypical = 512 << 10;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return kTypical;
}

}  // namespace ehat
