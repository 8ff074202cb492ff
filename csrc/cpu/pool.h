// Keeps the memory of large outputs for the next step. The C library hands a step's activations and
// gradients back to the system, which then has to clear each page again.
#pragma once

#include <sys/mman.h>

#include <map>
#include <mutex>
#include <new>

#include "operands.h"

namespace ehat {

// One stretch of addresses. The lowest gap that fits is used, so few pages are ever touched.
class Pool {
 public:
  explicit Pool(Index bytes)
      : bytes_(bytes),
        pages_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (pages_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(pages_, bytes, MADV_HUGEPAGE);
#endif
    gaps_.emplace(static_cast<char*>(pages_), bytes);
  }
  ~Pool() { munmap(pages_, bytes_); }

  // Null if there is no room.
  char* take(Index bytes) {
    bytes = round_up(bytes, kCacheLine);
    const std::lock_guard lock(mutex_);
    const auto gap = std::find_if(gaps_.begin(), gaps_.end(),
                                  [=](const auto& entry) { return entry.second >= bytes; });
    if (gap == gaps_.end()) return nullptr;
    const auto [start, room] = *gap;
    if (room > bytes) gaps_.emplace(start + bytes, room - bytes);
    gaps_.erase(gap);
    return start;
  }

  // From any thread.
  void give_back(char* start, Index bytes) {
    const std::lock_guard lock(mutex_);
    const auto gap = gaps_.emplace(start, round_up(bytes, kCacheLine)).first;
    join_next(gap);
    if (gap != gaps_.begin()) join_next(std::prev(gap));
  }

 private:
  using Gaps = std::map<char*, Index>;  // each one's start and size

  void join_next(Gaps::iterator gap) {
    const auto next = gaps_.find(gap->first + gap->second);
    if (next != gaps_.end()) gap->second += next->second, gaps_.erase(next);
  }

  const Index bytes_;
  void* const pages_;
  std::mutex mutex_;
  Gaps gaps_;
};

}  // namespace ehat
