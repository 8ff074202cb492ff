// `fuzz FIRST COUNT` checks every kernel against a scalar reference, on the shapes, strides, dtypes
// and thread counts that COUNT seeds choose, in each instruction set of this processor.
#include <cstdio>
#include <future>

#include "check_attention.h"
#include "check_matmul.h"
#include "check_plan.h"
#include "check_plan_backward.h"
#include "check_rows.h"
#include "check_threads.h"

using namespace ehat;

constexpr std::pair<const char*, void (*)(Trial&)> kChecks[] = {
    {"threads", check_threads},
    {"matmul", check_matmul},
    {"attention", check_attention},
    {"layer norm", check_layer_norm},
    {"embedding", check_embedding},
    {"dropout", check_dropout},
    {"cross-entropy", check_cross_entropy},
    {"divergence", check_divergence},
    {"rotary", check_rotary},
    {"gate", check_gate},
    {"AdamW", check_adamw},
    {"plan", check_plan},
    {"plan's gradients", check_plan_backward}};

#ifdef EHAT_EMULATED
namespace ehat {
extern const Kernels kEmulatedKernels;
}
const std::pair<const char*, const Kernels*> kSets[] = {
    {"emulated avx512_bf16", &kEmulatedKernels}};
#else
const auto kSets = instruction_sets();
#endif

int main(int argc, char** argv) {
  if (argc != 3) return std::fputs("usage: fuzz FIRST_SEED COUNT\n", stderr), 2;
  const unsigned long first = std::stoul(argv[1]), count = std::stoul(argv[2]);
  for (const auto& [set, kernels] : kSets) {
    for (unsigned long seed = first; seed < first + count; ++seed) {
      for (const auto& [name, check] : kChecks) {
        Trial trial{*kernels, std::mt19937_64(seed)};
        try {
          // A new thread's workspace is no larger than this call asks for.
          std::async(std::launch::async, check, std::ref(trial)).get();
        } catch (const std::runtime_error& error) {
          std::printf("%s, %s, seed %lu: %s\n", set, name, seed, error.what());
          return 1;
        }
      }
    }
    std::printf("%s: %lu rounds of %zu checks pass\n", set, count, std::size(kChecks));
    std::fflush(stdout);
  }
}
