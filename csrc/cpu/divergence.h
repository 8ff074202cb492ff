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
  const Matrix teacher_logits = p.teacher_logits;
  const Index classes = teacher_logits.cols, padded = round_up(classes, kLanes);
  if (p.labels[row] < 0) {
    p.losses[row] = 0;
    for (Index col = 0; p.with_grad && col < classes; col += kLanes)
      store(teacher_logits, row, col, Vec{});
    return;
  }
  float* const student_gaps = scratch(4 * padded);
  float *const student = student_gaps + padded, *const gaps = student + padded,
               *const teacher = gaps + padded;
  const float temperature = p.temperature,
              student_total = soften_row(p.logits, row, temperature, student_gaps, student);
  const float total = soften_row(teacher_logits, row, temperature, gaps, teacher);
  Vec sums{};
  for (Index col = 0; col < classes; col += kLanes) {
    const Vec probability = load(teacher + col) * (1 / total);
    sums +=
        probability == 0.f ? Vec{} : probability * (load(gaps + col) - load(student_gaps + col));
    if (p.with_grad)
      store(teacher_logits, row, col,
            (load(student + col) * (1 / student_total) - probability) * temperature);
  }
  p.losses[row] = temperature * temperature * (sum_lanes(sums) + std::log(student_total / total));
}

void divergence(const Divergence& p, int threads) {
  for_row_runs(p.logits, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) divergence_row(p, row);
  });
}

}  // namespace
}  // namespace ehat
