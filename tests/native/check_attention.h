#pragma once

#include "arrays.h"

namespace ehat {

struct AttentionReference {
  const Attention& p;
  const Array &q, &k, &v, &out_grad;
  Table out, q_grad, k_grad, v_grad, bias_grad;

  // One head of a sequence's `query` in `row`, at `position` among the keys from `first` on.
  void add(Index sequence, Index head, Index query, Index row, Index position, Index first,
           Index keys) {
    const auto bias_of = [&](Index key) {
      const Index reach = p.bias.reach, part = (sequence * p.heads + head) * p.bias.strides[1];
      if (reach < 0) return part + query * keys + key;
      return part + std::min(std::max<Index>(reach + key - position, 0), 2 * reach);
    };
    const Index size = out.cols / p.heads, start = head * size, end = start + size;
    const Index shift = (head / p.group - head) * size;  // from a query's channel to its key's
    std::vector<double> weights(keys), kept(keys), grads(keys);
    double total = 0, mean = 0;
    for (Index key = 0; key < keys; ++key) {
      if (position - key > p.reach_back || key - position > p.reach_ahead) continue;
      if (p.key_mask && !p.key_mask[first + key]) continue;
      double score = p.bias.data ? p.bias.data[bias_of(key)] : 0;
      kept[key] = dropout_factor(p.dropout, head, row, key);
      for (Index col = start; col < end; ++col) {
        score += q(row, col) * k(first + key, col + shift) * p.scale;
        grads[key] += out_grad(row, col) * v(first + key, col + shift) * kept[key];
      }
      total += weights[key] = std::exp(score);
      mean += weights[key] * grads[key];
    }
    for (Index key = 0; key < keys && total > 0; ++key) {
      const double weight = weights[key] / total;
      const double score_grad = weight * (grads[key] - mean / total) * p.scale;
      if (p.bias.data) bias_grad(0, bias_of(key)) += score_grad / p.scale;
      for (Index col = start; col < end; ++col) {
        out(row, col) += weight * kept[key] * v(first + key, col + shift);
        v_grad(first + key, col + shift) += weight * kept[key] * out_grad(row, col);
        q_grad(row, col) += score_grad * k(first + key, col + shift);
        k_grad(first + key, col + shift) += score_grad * q(row, col);
      }
    }
  }
};

inline void check_attention(Trial& trial) {
  const bool packed = trial.one_in(2);
  const Index sequences = trial.between(1, 3), group = trial.one_in(2) ? 1 : trial.between(2, 3);
  const Index heads = group * trial.between(1, group == 1 ? 3 : 2);
  const Index size = trial.size(1, 140), width = heads * size, key_width = width / group;
  Index queries = trial.size(0, 210), keys = trial.size(0, 210);
  std::vector<Index> query_offsets{0}, key_offsets{0};
  for (Index sequence = 0; sequence < sequences; ++sequence) {
    if (packed) queries = trial.size(0, 210), keys = trial.size(0, 210);
    query_offsets.push_back(query_offsets.back() + queries);
    key_offsets.push_back(key_offsets.back() + keys);
  }
  const Index rows = query_offsets.back(), key_rows = key_offsets.back();
  const auto batch = [&](Matrix all, Index length) {
    if (!packed) all.rows = length;
    return Batch{all, packed || !all ? 0 : length * all.row_stride};
  };
  const Array q = Array::input(trial, rows, width), out_grad = Array::input(trial, rows, width);
  const Array k = Array::input(trial, key_rows, key_width),
              v = Array::input(trial, key_rows, key_width);
  const Array out(DType::f32, rows, width, width + 1, 1);  // backward reads it, rounding and all
  const Array q_grad = Array::output(trial, rows, width);
  const Array k_grad = Array::output(trial, key_rows, key_width);
  const Array v_grad = Array::output(trial, key_rows, key_width);
  std::vector<float> stats(heads * 2 * rows, NAN);
  std::vector<std::uint8_t> mask(trial.one_in(2) ? key_rows : 0);
  for (auto& is_real : mask) is_real = !trial.one_in(4);
  const Index reach = trial.one_in(3) ? trial.size(0, 150) : 1 << 30;
  const Index distances = packed || trial.one_in(2) ? trial.size(0, 150) : -1;
  const Index part = trial.one_in(2) ? 0 : distances < 0 ? queries * keys : 2 * distances + 1;
  std::vector<float> bias(sequences * heads * part), bias_grad(bias.size());
  for (float& value : bias) value = trial.between(-64, 64) / 32.f;
  const auto as_bias = [&](std::vector<float>& values) {
    return Bias{part ? values.data() : nullptr, {heads * part, part, keys, 1}, distances};
  };
  const Attention p{batch(q, queries),
                    batch(k, keys),
                    batch(v, keys),
                    batch(out, queries),
                    stats.data(),
                    rows,
                    sequences,
                    heads,
                    packed ? query_offsets : std::vector<Index>(),
                    packed ? key_offsets : std::vector<Index>(),
                    mask.data(),
                    packed ? 0 : keys,
                    reach,
                    trial.one_in(2) ? 0 : reach,
                    1 / std::sqrt(1.f * size),
                    trial.dropout(),
                    as_bias(bias),
                    group};
  trial.kernels.attention_forward(p, trial.threads());
  trial.kernels.attention_backward(p,
                                   {batch(out_grad, queries), batch(q_grad, queries),
                                    batch(k_grad, keys), batch(v_grad, keys), as_bias(bias_grad)},
                                   trial.threads());

  const Table by_query(rows, width), by_key(key_rows, key_width);
  AttentionReference exact{p,        q,        k,      v,      out_grad,
                           by_query, by_query, by_key, by_key, Table(1, bias.size())};
  for (Index sequence = 0; sequence < sequences; ++sequence) {
    const Index end = query_offsets[sequence + 1], first = key_offsets[sequence];
    const Index count = key_offsets[sequence + 1] - first;
    for (Index row = query_offsets[sequence]; row < end; ++row) {
      for (Index head = 0; head < heads; ++head)
        exact.add(sequence, head, row - query_offsets[sequence], row, count - (end - row), first,
                  count);
    }
  }
  out.expect("out", 1e-4, exact.out);
  q_grad.expect("q_grad", 2e-4, exact.q_grad);
  k_grad.expect("k_grad", 2e-4, exact.k_grad);
  v_grad.expect("v_grad", 2e-4, exact.v_grad);
  const Array sums(DType::f32, 1, bias.size(), bias.size(), 1);
  std::copy(bias_grad.begin(), bias_grad.end(), reinterpret_cast<float*>(Matrix(sums).data));
  sums.expect("bias_grad", 1e-3, exact.bias_grad);
}

}  // namespace ehat
