// The processor's ceiling, against which the benchmarks state their share of peak.
#pragma once

#include "matmul.h"

namespace ehat {
namespace {

// Independent multiply-adds on registers only, as many as the matmul's tile has.
template <class Dot>
double multiply_add_rate(int threads) {
  constexpr int kChains = kTileRows * kTileVectors;
  constexpr Index kRounds = 1 << 22;
  const auto start = std::chrono::steady_clock::now();
  parallel_for(threads, threads, [](Index) {
    volatile float opaque = Dot::kOnes;
    const Vec one = splat(opaque);
    Vec sums[kChains];
    EHAT_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(opaque);
    for (Index round = 0; round < kRounds; ++round) {
      EHAT_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = Dot::add(sums[i], one, one);
    }
    EHAT_UNROLL for (int i = 0; i < kChains; ++i) opaque = sum_lanes(sums[i]);
  });
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return 2.0 * Dot::kPerWord * kLanes * kChains * kRounds * threads / seconds.count();
}

double peak_flops([[maybe_unused]] bool bf16, int threads) {
#ifdef EHAT_BF16_DOT
  if (bf16) return multiply_add_rate<Bf16Dot>(threads);
#endif
  return multiply_add_rate<Fp32Dot>(threads);
}

}  // namespace
}  // namespace ehat
