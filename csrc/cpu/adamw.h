#pragma once

#include "storage.h"

namespace ehat {
namespace {

// With the dtype known, the loop is short enough to keep the memory bus busy.
template <DType kDType, bool kActiveOnly>
void update_range(const AdamW& p, AdamWSlot slot, Index first, Index last) {
  for (Matrix* m : {&slot.param, &slot.grad, &slot.exp_avg, &slot.exp_avg_sq})
    *m = {m->data, kDType, 1, last, 0, 1};
  const float unscale = 1 / p.grad_scale, decay = 1 - p.lr * p.weight_decay, eps = p.eps;
  const float gain1 = 1 - p.beta1, beta2 = p.beta2, gain2 = 1 - p.beta2;
  const float step_size = p.lr / (1 - std::pow(p.beta1, slot.step));
  const float correction2 = 1 / std::sqrt(1 - std::pow(p.beta2, slot.step));
  for (Index i = first; i < last; i += kLanes) {
    const Vec grad = load(slot.grad, 0, i) * unscale;
    if (kActiveOnly && all_zero(grad)) continue;
    const Vec old_param = load(slot.param, 0, i);
    const Vec old_avg = load(slot.exp_avg, 0, i), old_avg_sq = load(slot.exp_avg_sq, 0, i);
    Vec avg = old_avg + (grad - old_avg) * gain1;
    Vec avg_sq = old_avg_sq * beta2 + grad * grad * gain2;
    Vec param = old_param * decay - step_size * avg / (sqrt(avg_sq) * correction2 + eps);
    if (kActiveOnly) {
      avg = grad == 0.f ? old_avg : avg;
      avg_sq = grad == 0.f ? old_avg_sq : avg_sq;
      param = grad == 0.f ? old_param : param;
    }
    store(slot.exp_avg, 0, i, avg);
    store(slot.exp_avg_sq, 0, i, avg_sq);
    store(slot.param, 0, i, param);
  }
}

template <bool kActiveOnly>
void update_all(const AdamW& p, int threads) {
  constexpr Index kRun = 1 << 18;
  std::vector<std::pair<const AdamWSlot*, Index>> runs;
  for (const AdamWSlot& slot : p.slots) {
    for (Index first = 0; first < slot.param.cols; first += kRun) runs.emplace_back(&slot, first);
  }
  parallel_for(runs.size(), threads, [&](Index task) {
    const auto [slot, first] = runs[task];
    const DType dtype = slot->param.dtype;
    const auto update = dtype == DType::f32    ? update_range<DType::f32, kActiveOnly>
                        : dtype == DType::bf16 ? update_range<DType::bf16, kActiveOnly>
                                               : update_range<DType::f16, kActiveOnly>;
    update(p, *slot, first, std::min(slot->param.cols, first + kRun));
  });
}

void adamw(const AdamW& p, int threads) {
  p.active_only ? update_all<true>(p, threads) : update_all<false>(p, threads);
}

}  // namespace
}  // namespace ehat
