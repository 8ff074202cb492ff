// Threads and their scratch memory: the same for every instruction set.
#pragma once

#include <functional>

#include "api.h"

namespace ehat {

// Runs task(0) to task(count - 1) in any order, and rethrows the first exception.
void parallel_for(Index count, int threads, const std::function<void(Index)>& task);

// The calling thread's workspace, aligned to a cache line. The next call invalidates it.
float* scratch(Index floats);

Index l2_cache_bytes();

}  // namespace ehat
