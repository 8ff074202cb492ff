// Each row's Kullback-Leibler divergence from a teacher, times the temperature's square.
#pragma once

#include "storage.h"

namespace ehat {
namespace {

// Fills `gaps` with a row's softened logits less their largest, and returns their exponentials'
// sum.
float soften_row(const Matrix logits, Index row, float temperature, float* gaps,
                 float* exponentials) {
  const Index classes = logits.cols;
  load_row(logits, row, gaps);
  std::fill(gaps + classes, gaps + round_up(classes, kLanes), -kInfinity);
  Vec maxima = splat(-kInfinity), sums{};
  for (Index col = 0; col < classes; col += kLanes) {
    const Vec value = load(gaps + col);
    maxima = value > maxima ? value : maxima;
  }
  float top = maxima[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, maxima[lane]);
  for (Index col = 0; col < classes; col += kLanes) {
    const Vec gap = (load(gaps + col) - top) * (1 / temperature);
    const Vec exponential = exp_nonpositive(gap);
    store(gaps + col, gap);
    store(exponentials + col, exponential);
    sums += exponential;
  }
  return sum_lanes(sums);
}

void divergence_row(const Divergence& p, Index row) {
  const Matrix taught = p.taught;
  const Index classes = taught.cols, padded = round_up(classes, kLanes);
  if (p.labels[row] < 0) {
    p.losses[row] = 0;
    for (Index col = 0; p.with_grad && col < classes; col += kLanes) store(taught, row, col, Vec{});
    return;
  }
  float* const own_gaps = scratch(4 * padded);
  float *const own = own_gaps + padded, *const gaps = own + padded, *const wanted = gaps + padded;
  const float heat = p.temperature, own_total = soften_row(p.logits, row, heat, own_gaps, own);
  const float total = soften_row(taught, row, heat, gaps, wanted);
  Vec sums{};
  for (Index col = 0; col < classes; col += kLanes) {
    const Vec chance = load(wanted + col) * (1 / total);
    sums += chance == 0.f ? Vec{} : chance * (load(gaps + col) - load(own_gaps + col));
    if (p.with_grad) store(taught, row, col, (load(own + col) * (1 / own_total) - chance) * heat);
  }
  p.losses[row] = heat * heat * (sum_lanes(sums) + std::log(own_total / total));
}

void divergence(const Divergence& p, int threads) {
  for_row_runs(p.logits, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) divergence_row(p, row);
  });
}

}  // namespace
}  // namespace ehat
