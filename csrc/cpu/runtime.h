// Threads and their scratch memory: the same for every instruction set.
#pragma once

#include <functional>

#include "api.h"

namespace ehat {

// Runs task(0) to task(count - 1) in any order, and rethrows the first exception. A task may call
// it too: threads that have run out of work then help with that task.
void parallel_for(Index count, int threads, const std::function<void(Index)>& task);

// Runs `body` on this thread. The others stay awake meanwhile, for the tasks of its parallel_for.
void in_one_region(int threads, const std::function<void()>& body);

// The calling thread's workspace, aligned to a cache line. Only a call for more moves it.
float* scratch(Index floats);

// All but the leading block of a matrix whose rows are dense.
void zero_outside(const Matrix& whole, Index rows, Index cols, int threads);

// Asks for huge pages under a large output that is about to be written. Allocators hand such blocks
// back to the system at every step, and faulting them in 4 KiB at a time takes longer than writing.
void prefer_huge_pages(const Matrix& out);

Index l2_cache_bytes();

}  // namespace ehat
