#include "runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <thread>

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

namespace {

// No exception may leave a parallel region, so the first is kept for later.
template <class Work>
void keeping_failure(std::exception_ptr& failure, Work work) {
  try {
    work();
  } catch (...) {
#pragma omp critical(ehat_failure)
    if (!failure) failure = std::current_exception();
  }
}

// The threads of one region. The leader waits only for tasks that have been claimed, and never for
// a thread as such, which the system may have set aside.
class Team {
 public:
  void share(Index count, const std::function<void(Index)>& task) {
    task_ = &task, count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    work_until([&] { return unfinished_ == 0; });
    if (failure) std::rethrow_exception(failure);
  }

  template <class Done>
  void work_until(Done is_done) {
    constexpr int kSpins = 1000;
    for (int idle = 0; !is_done();) {
      Index left = unclaimed_;
      if (left > 0 && unclaimed_.compare_exchange_weak(left, left - 1)) {
        keeping_failure(failure, [&] { (*task_)(count_ - left); });
        --unfinished_, idle = 0;
      } else if (idle == kSpins) {
        std::this_thread::yield();
      } else {
        ++idle;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
      }
    }
  }

  std::exception_ptr failure;

 private:
  const std::function<void(Index)>* task_ = nullptr;  // only read under a claim
  Index count_ = 0;
  std::atomic<Index> unclaimed_{0}, unfinished_{0};
};

thread_local Team* led_team = nullptr;

}  // namespace

void parallel_for(Index count, int threads, const std::function<void(Index)>& task) {
  if (count <= 1 || threads <= 1) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  if (led_team) return led_team->share(count, task);
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (Index i = 0; i < count; ++i) keeping_failure(failure, [&] { task(i); });
  if (failure) std::rethrow_exception(failure);
}

void in_one_region([[maybe_unused]] int threads, const std::function<void()>& body) {
  Team team;
  std::atomic<bool> is_over{false};
#pragma omp parallel num_threads(threads)
  {
#pragma omp master
    {
      led_team = &team;
      keeping_failure(team.failure, body);
      led_team = nullptr, is_over = true;
    }
    team.work_until([&] { return is_over.load(); });
  }
  if (team.failure) std::rethrow_exception(team.failure);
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
