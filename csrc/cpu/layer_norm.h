// LayerNorm and RMSNorm, with dropout and the residual. A row stays in L1, so backward recomputes
// the statistics.
#pragma once

#include "dropout.h"
#include "lookahead.h"

namespace ehat {
namespace {

// The mean of term(col) along a row. Four sums take turns, so that none waits for the one before.
template <class Term>
EHAT_INLINE float mean_of(Index width, Term term) {
  Vec sums[4] = {};
  Index col = 0;
  while (col + 4 * kLanes <= width) {
    EHAT_UNROLL for (Vec& sum : sums) sum += term(col), col += kLanes;
  }
  for (; col < width; col += kLanes) sums[0] += first_lanes(term(col), width - col);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / width;
}

// Centres a row in place and returns 1 / deviation. The second mean is the rounding error of the
// first, which matters when that dwarfs the deviation.
EHAT_INLINE float centre(float* row, Index width, float eps) {
  const float mean = mean_of(width, [=](Index col) EHAT_INLINED { return load(row + col); });
  const float rest = mean_of(width, [=](Index col) EHAT_INLINED { return load(row + col) - mean; });
  const float variance = mean_of(width, [=](Index col) EHAT_INLINED {
    const Vec centred = load(row + col) - mean - rest;
    store(row + col, centred);
    return centred * centred;
  });
  return 1 / std::sqrt(variance + eps);
}

EHAT_INLINE float inverse_root_mean_square(const float* row, Index width, float eps) {
  const auto square = [=](Index col) EHAT_INLINED { return load(row + col) * load(row + col); };
  return 1 / std::sqrt(mean_of(width, square) + eps);
}

EHAT_INLINE float scale_of(float* row, Index width, float eps, bool is_rms) {
  return is_rms ? inverse_root_mean_square(row, width, eps) : centre(row, width, eps);
}

EHAT_INLINE void load_or_fill(const Matrix& vector, Index padded, float fill, float* target) {
  if (vector) return load_row(vector, 0, target);
  std::fill_n(target, padded, fill);
}

void normalise_rows(const LayerNorm p, Index first, Index last) {
  const Index width = p.x.cols, padded = round_up(width, kLanes);
  float* const values = scratch(3 * padded);
  float *const weight = values + padded, *const bias = weight + padded;
  load_or_fill(p.weight, padded, 1, weight);
  load_or_fill(p.bias, padded, 0, bias);
  const DropoutMask mask(p.dropout);
  for (Index row = first; row < last; ++row) {
    const Bits key = mask.row_keys(same_in_lanes(row));
    const auto fetch_inputs = next_rows(p.x, p.residual, row);
    const auto fetch_outputs = next_rows(p.out, p.total, row);
    read_row(p.x, row, [&](Index col, Vec x) EHAT_INLINED {
      fetch_outputs(col);
      store(values + col, x * mask.factors(key, counting_from(col)));
    });
    if (p.residual) add_row(p.residual, row, values);
    if (p.total) store_row(p.total, row, values);
    const float scale = scale_of(values, width, p.eps, p.is_rms) * p.boost;
    write_row(p.out, row, [&](Index col) EHAT_INLINED {
      fetch_inputs(col);
      return load(values + col) * scale * load(weight + col) + load(bias + col);
    });
  }
}

void layer_norm_forward(const LayerNorm& p, int threads) {
  for_row_runs(p.x, threads, [&](Index first, Index last) { normalise_rows(p, first, last); });
}

// Writes the input gradients of some rows, and adds their share of the parameter gradients.
void differentiate_rows(const LayerNormGrads p, Index first, Index last, float* weight_grad,
                        float* bias_grad) {
  const Index width = p.total.cols, padded = round_up(width, kLanes);
  float* const normed = scratch(3 * padded);
  float *const weight = normed + padded, *const normed_grad = weight + padded;
  load_or_fill(p.weight, padded, 1, weight);
  const DropoutMask mask(p.dropout);
  for (Index row = first; row < last; ++row) {
    load_row(p.total, row, normed);
    const float scale = scale_of(normed, width, p.eps, p.is_rms);
    Vec sum{}, dot{};
    const auto fetch_inputs = next_rows(p.total, p.grad, row);
    const auto fetch_outputs = next_rows(p.x_grad, p.residual_grad, row);
    read_row(p.grad, row, [&](Index col, Vec grad) EHAT_INLINED {
      fetch_outputs(col);
      const Vec value = load(normed + col) * scale;
      const Vec weighted = grad * p.boost * load(weight + col);
      store(normed + col, value);
      store(normed_grad + col, weighted);
      store(weight_grad + col, load(weight_grad + col) + grad * p.boost * value);
      store(bias_grad + col, load(bias_grad + col) + grad);
      sum += weighted;
      dot += weighted * value;
    });
    const float mean = p.is_rms ? 0 : sum_lanes(sum) / width, projection = sum_lanes(dot) / width;
    const Bits key = mask.row_keys(same_in_lanes(row));
    const auto total_grad = [&](Index col) EHAT_INLINED {
      return (load(normed_grad + col) - mean - load(normed + col) * projection) * scale;
    };
    if (p.residual_grad) write_row(p.residual_grad, row, total_grad);
    write_row(p.x_grad, row, [&](Index col) EHAT_INLINED {
      fetch_inputs(col);
      return total_grad(col) * mask.factors(key, counting_from(col));
    });
  }
}

void layer_norm_backward(const LayerNormGrads& p, int threads) {
  // The rows are cut by their count alone, so the sums do not depend on the thread count.
  const Index rows = p.total.rows, padded = round_up(p.total.cols, kLanes);
  const Index parts = std::clamp<Index>(rows / 64, 1, 64), run = ceil_div(rows, parts);
  std::vector<float> partial(parts * 2 * padded);
  float* const sums = partial.data();
  parallel_for(parts, threads, [&](Index part) {
    float* part_sums = sums + part * 2 * padded;
    differentiate_rows(p, part * run, std::min(rows, (part + 1) * run), part_sums,
                       part_sums + padded);
  });
  for (Index part = 1; part < parts; ++part) {
    for (Index col = 0; col < 2 * padded; col += kLanes)
      store(sums + col, load(sums + col) + load(sums + part * 2 * padded + col));
  }
  if (p.weight_grad) store_row(p.weight_grad, 0, sums);
  if (p.bias_grad) store_row(p.bias_grad, 0, sums + padded);
}

}  // namespace
}  // namespace ehat
