#pragma once

#include "../../csrc/cpu/runtime.h"
#include "arrays.h"

namespace ehat {

inline double activated(double x, Activation activation) {
  if (activation == Activation::gelu) return x * std::erfc(-x / std::sqrt(2.)) / 2;
  if (activation == Activation::gelu_tanh)
    return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  return activation == Activation::relu ? std::max(x, 0.) : x;
}

inline void check_matmul(Trial& trial) {
  // One size at a time crosses the largest blocks, so that the reference stays quick.
  const Index longest = trial.between(0, 2), terms = trial.one_in(4) ? trial.between(2, 3) : 1;
  const auto size = [&](Index which) { return trial.size(0, which == longest ? 2600 : 140); };
  const Index rows = size(0), cols = size(1), depth = size(2);
  std::vector<Array> left, right;
  for (Index term = 0; term < terms; ++term) {
    left.push_back(Array::input(trial, rows, depth));
    right.push_back(Array::input(trial, cols, depth));
  }
  const Array bias = Array::maybe_input(trial, 1, cols), out = Array::output(trial, rows, cols);
  const Array multiplier = Array::maybe_input(trial, rows, cols);
  const Array addend = Array::maybe_input(trial, rows, cols);
  const auto activation = Activation(trial.between(0, 4));
  const Array slope =
      activation == Activation::none ? Array() : Array::maybe_output(trial, rows, cols);
  const Array left_sums = trial.one_in(4) ? Array::output(trial, 1, rows) : Array();
  const Matmul call{{left.begin(), left.end()},
                    {right.begin(), right.end()},
                    out,
                    bias,
                    multiplier,
                    addend,
                    activation,
                    slope,
                    left_sums,
                    trial.one_in(2)};
  const auto multiply = [&] { trial.kernels.matmul(call, trial.threads()); };
  // A thread without a rectangle of its own takes rows from the others.
  trial.one_in(2) ? multiply() : in_one_region(4, multiply);

  Table sums(rows, cols), row_sums(1, rows), weights(cols, depth);
  for (Index term = 0; term < terms; ++term) {
    for (Index i = 0; i < cols * depth; ++i) weights.values[i] = right[term](i / depth, i % depth);
    for (Index row = 0; row < rows; ++row) {
      for (Index i = 0; i < depth; ++i) {
        const double x = left[term](row, i);
        row_sums(0, row) += x;
        for (Index col = 0; col < cols; ++col) sums(row, col) += x * weights(col, i);
      }
    }
  }
  const auto value = [&](Index row, Index col, double nudge) {
    return activated(sums(row, col) + bias(0, col) + nudge, activation);
  };
  out.expect("out", 2e-5, [&](Index row, Index col) {
    return value(row, col, 0) * multiplier(row, col, 1) + addend(row, col);
  });
  // From the left, where ReLU's slope at 0 is 0.
  slope.expect("slope", 2e-5, [&](Index row, Index col) {
    return (value(row, col, 0) - value(row, col, -1e-6)) / 1e-6;
  });
  left_sums.expect("left_sums", 0, row_sums);
}

}  // namespace ehat
