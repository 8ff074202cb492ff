#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "../../csrc/cpu/runtime.h"
#include "arrays.h"

namespace ehat {

// Tasks within tasks run once each, leave their caller's scratch memory alone, and may throw.
inline void check_nested_tasks(Trial& trial) {
  const Index outer = trial.between(0, 5), inner = trial.between(0, 9), leaves = outer * inner * 2;
  const Index failing = leaves && trial.one_in(4) ? trial.between(0, leaves - 1) : -1;
  const int threads = trial.threads();
  std::vector<std::atomic<int>> calls(leaves);
  bool has_thrown = false;
  try {
    parallel_for(outer, threads, [&](Index task) {
      float* const memory = scratch(2);
      memory[1] = task;
      parallel_for(inner, threads, [&](Index part) {
        *scratch(1) = -1;
        parallel_for(2, threads, [&](Index half) {
          const Index leaf = (task * inner + part) * 2 + half;
          ++calls[leaf];
          std::this_thread::yield();
          if (leaf == failing) throw std::bad_alloc();
        });
      });
      if (memory[1] != task) throw std::runtime_error("a task's scratch memory was overwritten");
    });
  } catch (const std::bad_alloc&) {
    has_thrown = true;
  }
  if (has_thrown != (failing >= 0)) throw std::runtime_error("an exception was lost");
  for (const auto& count : calls) {
    if (count > 1 || (count == 0 && !has_thrown)) throw std::runtime_error("a task ran not once");
  }
}

// A task whose two parts wait for each other ends only if the idle thread takes one.
inline void check_helping() {
  std::atomic<int> begun{0};
  const auto limit = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  parallel_for(2, 2, [&](Index task) {
    parallel_for(2 * task, 2, [&](Index) {
      for (++begun; begun < 2; std::this_thread::yield()) {
        if (std::chrono::steady_clock::now() > limit) throw std::runtime_error("nobody helped");
      }
    });
  });
}

inline void check_threads(Trial& trial) {
  check_nested_tasks(trial);
  check_helping();
}

}  // namespace ehat
