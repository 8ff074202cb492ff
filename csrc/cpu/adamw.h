#pragma once

#include "storage.h"

namespace ehat {
namespace {

// With the dtype known, the loop is short enough to keep the memory bus busy.
template <DType kDType>
void update_range(AdamW p, Index first, Index last) {
  for (Matrix* m : {&p.param, &p.grad, &p.exp_avg, &p.exp_avg_sq})
    *m = {m->data, kDType, 1, last, 0, 1};
  const float unscale = 1 / p.grad_scale, decay = 1 - p.lr * p.weight_decay, eps = p.eps;
  const float gain1 = 1 - p.beta1, beta2 = p.beta2, gain2 = 1 - p.beta2;
  const float step_size = p.lr / (1 - std::pow(p.beta1, p.step));
  const float correction2 = 1 / std::sqrt(1 - std::pow(p.beta2, p.step));
  for (Index i = first; i < last; i += kLanes) {
    const Vec grad = load(p.grad, 0, i) * unscale;
    if (p.active_only && all_zero(grad)) continue;
    const Vec old_param = load(p.param, 0, i);
    const Vec old_avg = load(p.exp_avg, 0, i), old_avg_sq = load(p.exp_avg_sq, 0, i);
    Vec avg = old_avg + (grad - old_avg) * gain1;
    Vec avg_sq = old_avg_sq * beta2 + grad * grad * gain2;
    Vec param = old_param * decay - step_size * avg / (sqrt(avg_sq) * correction2 + eps);
    if (p.active_only) {
      avg = grad == 0.f ? old_avg : avg;
      avg_sq = grad == 0.f ? old_avg_sq : avg_sq;
      param = grad == 0.f ? old_param : param;
    }
    store(p.exp_avg, 0, i, avg);
    store(p.exp_avg_sq, 0, i, avg_sq);
    store(p.param, 0, i, param);
  }
}

void adamw(const AdamW& p, int threads) {
  constexpr Index kRun = 1 << 16;
  parallel_for(ceil_div(p.param.cols, kRun), threads, [&](Index task) {
    const auto update = p.param.dtype == DType::f32    ? update_range<DType::f32>
                        : p.param.dtype == DType::bf16 ? update_range<DType::bf16>
                                                       : update_range<DType::f16>;
    update(p, task * kRun, std::min(p.param.cols, (task + 1) * kRun));
  });
}

}  // namespace
}  // namespace ehat
