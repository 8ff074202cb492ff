// The kernels that treat each row on its own.
#pragma once

#include "arrays.h"

namespace ehat {

inline void check_layer_norm(Trial& trial) {
  const Index rows = trial.size(0, 200), width = trial.size(1, 600);
  const Array x = Array::input(trial, rows, width), grad = Array::input(trial, rows, width);
  const Array residual = Array::maybe_input(trial, rows, width);
  const Array weight = Array::maybe_input(trial, 1, width),
              bias = Array::maybe_input(trial, 1, width);
  const Array total(DType::f32, rows, width, width + 1, 1);  // backward reads it, rounding and all
  const Array out = Array::output(trial, rows, width), x_grad = Array::output(trial, rows, width);
  const Array residual_grad = Array::maybe_output(trial, rows, width);
  const Array weight_grad = Array::maybe_output(trial, 1, width);
  const Array bias_grad = Array::maybe_output(trial, 1, width);
  const Dropout dropout = trial.dropout();
  constexpr float kEps = 0.01f;
  const bool is_rms = trial.one_in(2);
  const float boost = is_rms ? trial.between(8, 10) / 8.f : 1;
  trial.kernels.layer_norm_forward(
      {x, residual, weight, bias, total, out, kEps, dropout, is_rms, boost}, trial.threads());
  trial.kernels.layer_norm_backward({grad, total, weight, x_grad, residual_grad, weight_grad,
                                     bias_grad, kEps, dropout, is_rms, boost},
                                    trial.threads());

  const auto kept = [&](Index row, Index col) { return dropout_factor(dropout, 0, row, col); };
  total.expect("total", 1e-6,
               [&](Index r, Index c) { return x(r, c) * kept(r, c) + residual(r, c); });
  Table normed(rows, width), total_grad(rows, width), gain_sums(1, width), shift_sums(1, width);
  for (Index row = 0; row < rows; ++row) {
    const auto mean = [&](auto term) {
      double sum = 0;
      for (Index col = 0; col < width; ++col) sum += term(col);
      return sum / width;
    };
    const auto weighted = [&](Index col) { return grad(row, col) * boost * weight(0, col, 1); };
    const double centre = is_rms ? 0 : mean([&](Index col) { return total(row, col); });
    const double deviation =
        std::sqrt(kEps + mean([&](Index col) { return std::pow(total(row, col) - centre, 2); }));
    for (Index col = 0; col < width; ++col)
      normed(row, col) = (total(row, col) - centre) / deviation;
    const double level = is_rms ? 0 : mean(weighted);
    const double along = mean([&](Index col) { return weighted(col) * normed(row, col); });
    for (Index col = 0; col < width; ++col) {
      total_grad(row, col) = (weighted(col) - level - normed(row, col) * along) / deviation;
      gain_sums(0, col) += grad(row, col) * boost * normed(row, col);
      shift_sums(0, col) += grad(row, col);
    }
  }
  out.expect("out", 2e-5,
             [&](Index r, Index c) { return normed(r, c) * boost * weight(0, c, 1) + bias(0, c); });
  x_grad.expect("x_grad", 2e-4, [&](Index r, Index c) { return total_grad(r, c) * kept(r, c); });
  residual_grad.expect("residual_grad", 1e-4, total_grad);
  weight_grad.expect("weight_grad", 5e-4, gain_sums);
  bias_grad.expect("bias_grad", 0, shift_sums);
}

inline void check_embedding(Trial& trial) {
  const Index rows = trial.size(0, 300), words = trial.size(1, 300), width = trial.size(0, 300);
  const Index spare = trial.size(0, 40), padding_id = trial.between(-1, words - 1);
  std::vector<Index> ids(rows);
  for (Index& id : ids) id = trial.between(0, words - 1);
  const Array table = Array::input(trial, words, width), grad = Array::input(trial, rows, width);
  const Array out = Array::output(trial, rows, width);
  const Array table_grad = Array::output(trial, words, width + spare);
  trial.kernels.embedding_forward(ids, table, out, trial.threads());
  trial.kernels.embedding_backward(ids, grad, table_grad, padding_id, trial.threads());

  Table sums(words, width + spare);
  for (Index row = 0; row < rows; ++row) {
    for (Index col = 0; col < width && ids[row] != padding_id; ++col)
      sums(ids[row], col) += grad(row, col);
  }
  out.expect("out", 0, [&](Index row, Index col) { return table(ids[row], col); });
  table_grad.expect("table_grad", 0, sums);
}

inline void check_dropout(Trial& trial) {
  const Index rows = trial.size(0, 300), width = trial.size(0, 300);
  const Array x = Array::input(trial, rows, width), out = Array::output(trial, rows, width);
  const Dropout dropout = trial.dropout();
  trial.kernels.dropout(x, out, dropout, trial.threads());
  out.expect("out", 0,
             [&](Index r, Index c) { return x(r, c) * dropout_factor(dropout, 0, r, c); });
}

inline void check_cross_entropy(Trial& trial) {
  const Index rows = trial.size(0, 100), classes = trial.size(1, 2000);
  const Array before = Array::output(trial, rows, classes).randomised(trial), logits = before;
  const Array losses(DType::f32, 1, rows, rows, 1);
  std::vector<Index> labels(rows);
  for (Index& label : labels) label = trial.one_in(5) ? -100 : trial.between(0, classes - 1);
  const float smoothing = trial.between(0, 2) / 8.f;
  const bool with_grad = trial.one_in(2);
  trial.kernels.cross_entropy(
      {logits, labels, reinterpret_cast<float*>(Matrix(losses).data), smoothing, with_grad},
      trial.threads());

  Table loss(1, rows), grad(rows, classes);
  for (Index row = 0; row < rows; ++row) {
    double total = 0;
    for (Index col = 0; col < classes; ++col) total += std::exp(before(row, col));
    for (Index col = 0; col < classes && labels[row] >= 0; ++col) {
      const double chance = std::exp(before(row, col)) / total;
      const double target = (col == labels[row]) * (1. - smoothing) + 1. * smoothing / classes;
      loss(0, row) -= target * std::log(chance);
      grad(row, col) = chance - target;
    }
  }
  losses.expect("losses", 1e-5, loss);
  logits.expect("logits", 1e-5,
                [&](Index r, Index c) { return with_grad ? grad(r, c) : before(r, c); });
}

inline void check_divergence(Trial& trial) {
  const Index rows = trial.size(0, 100), classes = trial.size(1, 2000);
  const Array logits = Array::input(trial, rows, classes), losses(DType::f32, 1, rows, rows, 1);
  const Array before = Array::output(trial, rows, classes).randomised(trial), taught = before;
  std::vector<Index> labels(rows);
  for (Index& label : labels) label = trial.one_in(5) ? -100 : 0;
  const float heat = trial.between(1, 4) / 2.f;
  const bool with_grad = trial.one_in(2);
  trial.kernels.divergence(
      {logits, taught, labels, reinterpret_cast<float*>(Matrix(losses).data), heat, with_grad},
      trial.threads());

  Table loss(1, rows), grad(rows, classes);
  for (Index row = 0; row < rows; ++row) {
    double own_total = 0, total = 0;
    for (Index col = 0; col < classes; ++col)
      own_total += std::exp(logits(row, col) / heat), total += std::exp(before(row, col) / heat);
    for (Index col = 0; col < classes && labels[row] >= 0; ++col) {
      const double own = std::exp(logits(row, col) / heat) / own_total;
      const double wanted = std::exp(before(row, col) / heat) / total;
      loss(0, row) += heat * heat * wanted * std::log(wanted / own);
      grad(row, col) = heat * (own - wanted);
    }
  }
  losses.expect("losses", 1e-5, loss);
  taught.expect("taught", 1e-5,
                [&](Index r, Index c) { return with_grad ? grad(r, c) : before(r, c); });
}

inline void check_rotary(Trial& trial) {
  const Index rows = trial.size(0, 300), half = trial.size(1, 70);
  const Index width = 2 * half * trial.between(0, 4);
  const Array x = Array::input(trial, rows, width), turns = Array::input(trial, rows, 2 * half);
  const Array out = Array::output(trial, rows, width);
  const bool backwards = trial.one_in(2);
  trial.kernels.rotary({x, turns, out, backwards}, trial.threads());
  out.expect("out", 0, [&](Index r, Index c) {
    const double other = c / half % 2 ? x(r, c - half) : -x(r, c + half);
    return x(r, c) * turns(r, c % half) + other * turns(r, half + c % half) * (backwards ? -1 : 1);
  });
}

inline void check_gate(Trial& trial) {
  const Index rows = trial.size(0, 300), width = trial.size(0, 300);
  const Array gate = Array::input(trial, rows, width), up = Array::input(trial, rows, width);
  const Array grad = Array::maybe_input(trial, rows, width);
  const auto grad_output = [&] {
    return Matrix(grad) ? Array::output(trial, rows, width) : Array();
  };
  const Array product = Array::output(trial, rows, width);
  const Array gate_grad = grad_output(), up_grad = grad_output();
  const bool is_silu = trial.one_in(2);
  trial.kernels.gate(
      {gate, up, product, grad, gate_grad, up_grad, is_silu ? Activation::silu : Activation::gelu},
      trial.threads());

  const auto opened = [&](double x) {
    return x * (is_silu ? 1 / (1 + std::exp(-x)) : std::erfc(-x / std::sqrt(2.)) / 2);
  };
  product.expect("product", 2e-6, [&](Index r, Index c) { return opened(gate(r, c)) * up(r, c); });
  up_grad.expect("up_grad", 2e-6,
                 [&](Index r, Index c) { return opened(gate(r, c)) * grad(r, c); });
  gate_grad.expect("gate_grad", 4e-6, [&](Index r, Index c) {
    return (opened(gate(r, c) + 1e-5) - opened(gate(r, c) - 1e-5)) / 2e-5 * up(r, c) * grad(r, c);
  });
}

inline void check_adamw(Trial& trial) {
  const Index count = trial.size(0, trial.one_in(8) ? 300000 : 3000);
  const Array blank(trial.dtype(), 1, count, count, 1), grad = blank.randomised(trial);
  const Array old_param = blank.randomised(trial), param = old_param;
  const Array old_avg = blank.randomised(trial), avg = old_avg;
  const Array old_square = blank.randomised(trial, 1), square = old_square;
  const AdamWSlot slot{param, grad, avg, square, 1. * trial.between(1, 50)};
  const AdamW p{{slot}, 0.01, 0.9, 0.99, 1e-6, 0.1, 2, trial.one_in(2)};
  trial.kernels.adamw(p, trial.threads());

  Table params(1, count), avgs(1, count), squares(1, count);
  for (Index i = 0; i < count; ++i) {
    const double g = grad(0, i) / p.grad_scale, moves = g != 0 || !p.active_only;
    avgs(0, i) = old_avg(0, i) + moves * (1 - p.beta1) * (g - old_avg(0, i));
    squares(0, i) = old_square(0, i) + moves * (1 - p.beta2) * (g * g - old_square(0, i));
    const double spread = std::sqrt(squares(0, i) / (1 - std::pow(p.beta2, slot.step))) + p.eps;
    const double change = avgs(0, i) / (1 - std::pow(p.beta1, slot.step)) / spread;
    params(0, i) = old_param(0, i) - moves * p.lr * (change + p.weight_decay * old_param(0, i));
  }
  param.expect("param", 1e-6, params);
  avg.expect("exp_avg", 1e-6, avgs);
  square.expect("exp_avg_sq", 1e-6, squares);
}

}  // namespace ehat
