#include "runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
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

// The tasks of one parallel_for. Its caller waits only for those that have been claimed, and never
// for a thread as such, which the system may have set aside.
struct alignas(64) Job {
  const std::function<void(Index)>* task = nullptr;  // only read under a claim
  Index count = 0;
  std::atomic<Index> unclaimed{0}, unfinished{0};
  std::exception_ptr failure;
};

// A thread's place in a region, whose first job is the leader's. The others are posted by its
// tasks.
struct Seat {
  std::vector<Job>* jobs = nullptr;
  Job* own_job = nullptr;
  Job* next = nullptr;  // for this thread's next parallel_for, which is serial without one
};
thread_local Seat seat;

bool run_a_task(Job& job) {
  Index left = job.unclaimed;
  if (left == 0 || !job.unclaimed.compare_exchange_weak(left, left - 1)) return left > 0;
  Job* const next = std::exchange(seat.next, &job == seat.jobs->data() ? seat.own_job : nullptr);
  keeping_failure(job.failure, [&] { (*job.task)(job.count - left); });
  seat.next = next;
  --job.unfinished;
  return true;
}

// Takes tasks from the earliest job that has any.
template <class Done>
void work_until(Job* first, Job* last, Done is_done) {
  constexpr int kSpins = 1000;
  for (int idle = 0; !is_done();) {
    if (std::any_of(first, last, run_a_task)) {
      idle = 0;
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

}  // namespace

void parallel_for(Index count, int threads, const std::function<void(Index)>& task) {
  if (count <= 1 || threads <= 1 || (seat.jobs && !seat.next)) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  if (!seat.jobs) return in_one_region(threads, [&] { parallel_for(count, threads, task); });
  Job& job = *seat.next;
  job.task = &task, job.count = count;
  job.unfinished = count;
  job.unclaimed = count;
  // Within a task, a thread takes no other's work, which would overwrite its scratch memory.
  work_until(&job, &job + (&job == seat.own_job ? 1 : seat.jobs->size()),
             [&] { return job.unfinished == 0; });
  if (job.failure) std::rethrow_exception(std::exchange(job.failure, nullptr));
}

void in_one_region(int threads, const std::function<void()>& body) {
  std::vector<Job> jobs(1 + threads);
  std::atomic<int> seated{0};
  std::atomic<bool> is_over{false};
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  {
    seat = {&jobs, &jobs[++seated], jobs.data()};
#pragma omp master
    {
      keeping_failure(failure, body);
      is_over = true;
    }
    work_until(jobs.data(), jobs.data() + jobs.size(), [&] { return is_over.load(); });
    seat = {};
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

void zero_outside(const Matrix& whole, Index rows, Index cols, int threads) {
  if (whole.cols == 0) return;
  const Index run = ceil_div(1 << 16, whole.cols), first = cols < whole.cols ? 0 : rows;
  parallel_for(ceil_div(whole.rows - first, run), threads, [&](Index task) {
    const Index start = first + task * run;
    for (Index row = start; row < std::min(start + run, whole.rows); ++row) {
      const Index col = row < rows ? cols : 0;
      std::memset(whole.at(row, col), 0, (whole.cols - col) * size_of(whole.dtype));
    }
  });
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
