// Each row's cross-entropy, after which the logits are replaced by their gradient.
#pragma once

#include "storage.h"

namespace ehat {
namespace {

void cross_entropy_row(const CrossEntropy& p, Index row, float* values) {
  const Matrix logits = p.logits;
  const Index classes = logits.cols, label = p.labels[row];
  if (label < 0) {
    p.losses[row] = 0;
    for (Index col = 0; p.with_grad && col < classes; col += kLanes) store(logits, row, col, Vec{});
    return;
  }
  load_row(logits, row, values);
  const float chosen = values[label];
  std::fill(values + classes, values + round_up(classes, kLanes), chosen);  // not above the maximum
  Vec maxima = splat(chosen);
  for (Index col = 0; col < classes; col += kLanes) {
    const Vec value = load(values + col);
    maxima = value > maxima ? value : maxima;
  }
  float top = maxima[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, maxima[lane]);

  Vec gaps{}, exponentials{};
  for (Index col = 0; col < classes; col += kLanes) {
    const Vec gap = load(values + col) - top, exponential = exp_nonpositive(gap);
    gaps += first_lanes(gap, classes - col);
    exponentials += first_lanes(exponential, classes - col);
    store(values + col, exponential);
  }
  const float total = sum_lanes(exponentials), spread = p.smoothing / classes;
  // Without smoothing, a logit of minus infinity must not give 0 * infinity.
  p.losses[row] = std::log(total) - (1 - p.smoothing) * (chosen - top) -
                  (spread > 0 ? spread * sum_lanes(gaps) : 0);
  if (!p.with_grad) return;
  values[label] -= (1 - p.smoothing) * total;
  for (Index col = 0; col < classes; col += kLanes)
    store(logits, row, col, load(values + col) * (1 / total) - spread);
}

void cross_entropy(const CrossEntropy& p, int threads) {
  for_row_runs(p.logits, threads, [&](Index first, Index last) {
    float* values = scratch(round_up(p.logits.cols, kLanes));
    for (Index row = first; row < last; ++row) cross_entropy_row(p, row, values);
  });
}

}  // namespace
}  // namespace ehat
