// Attention's gradients. The weights are computed again, from each query's maximum and sum.
#pragma once

#include "attention_tiles.h"

namespace ehat {
namespace {

// Turns scores into the weights that forward used, and their gradients into those of the scores.
// `means` holds each query's weight gradients, averaged under its weights. If it is null the tile
// has all the keys, and gives that average itself, with rounding errors that cancel.
void differentiate_softmax(const Head& head, Index query, Index queries, Index key, Index keys,
                           const float* means, float* scores, float* grads) {
  const DropoutMask dropout = head.dropout;
  for (Index q = 0; q < queries; q += kLanes) {
    const auto stat = [&](const float* values) { return reinterpret_cast<const char*>(values); };
    const Vec maximum = read<Vec>(stat(head.maxima(query + q)), queries - q);
    const Vec inverse = read<Vec>(stat(head.inverse_sums(query + q)), queries - q);
    const Bits row_keys = dropout.row_keys(counting_from(head.first_row + query + q));
    const auto span = head.band(query, key).transposed().span(q, kLanes, keys);
    head.mask(scores + q, query + q, key, span);
    clear_around(scores + q, span, keys);
    clear_around(grads + q, span, keys);
    const Index start = span.first * kBlock + q;
    Vec weights[kBlock], mean{};
    for (Index k = span.first, at = start; k < span.second; ++k, at += kBlock) {
      const Vec kept = dropout.factors(row_keys, same_in_lanes(key + k));
      const Vec grad = load(grads + at) * kept;
      weights[k] = exp_nonpositive(load(scores + at) - maximum) * inverse;
      mean += weights[k] * grad;
      store(scores + at, weights[k] * kept);
      store(grads + at, grad);
    }
    if (means) mean = load(means + q);
    for (Index k = span.first, at = start; k < span.second; ++k, at += kBlock)
      store(grads + at, weights[k] * (load(grads + at) - mean));
  }
}

// One task does a whole head, so that the sums over blocks have a fixed order.
void differentiate_head(const Head& head, const Head& next, const AttentionGrads& grads,
                        const Matrix k_grad_rows, const Matrix v_grad_rows) {
  const Attention& p = head.p;
  const Index stride = head.stride, block = kBlock * stride;
  // Register tiles run past the last key of a block. They add zeros there.
  const Index sums_size = (head.keys + kWideRows) * stride;
  float* const q = scratch(7 * block + 2 * kBlock * kBlock + 2 * sums_size);
  float *const q_t = q + block, *const out_grad = q_t + block, *const out_grad_t = out_grad + block;
  float *const k = out_grad_t + block, *const v = k + block, *const q_grad = v + block;
  float *const weights = q_grad + block, *const score_grads = weights + kBlock * kBlock;
  float *const k_grad = score_grads + kBlock * kBlock, *const v_grad = k_grad + sums_size;
  std::fill_n(k_grad, 2 * sums_size, 0.f);
  Lookahead ahead =
      head.fetching(5, {head.all_queries(grads.q), k_grad_rows, v_grad_rows, next.all_queries(p.q),
                        next.all_queries(grads.out), next.all_keys(p.k), next.all_keys(p.v)});

  for (Index query = 0; query < head.queries; query += kBlock) {
    const Index queries = std::min(kBlock, head.queries - query);
    const Matrix q_rows = head.query_rows(p.q, query, queries);
    const Matrix out_rows = head.query_rows(p.out, query, queries);
    const Matrix out_grad_rows = head.query_rows(grads.out, query, queries);
    const auto [first, last] = head.keys_seen(query, queries);
    const bool one_tile = last - first <= kBlock;
    float means[kBlock] = {};
    for (Index row = 0; row < queries; ++row) {
      load_row(q_rows, row, q + row * stride);
      load_row(out_grad_rows, row, out_grad + row * stride);
      if (one_tile) continue;
      Vec sum{};
      for (Index col = 0; col < head.size; col += kLanes)
        sum += load(out_rows, row, col) * load(out_grad + row * stride + col);
      means[row] = sum_lanes(sum);
    }
    load_transposed(q_rows, q_t);
    load_transposed(out_grad_rows, out_grad_t);

    if (first >= last) std::fill_n(q_grad, block, 0.f);
    for (Index key = first; key < last; key += kBlock) {
      const Index keys = std::min(kBlock, last - key);
      const Band band = head.score(query, queries, key, keys, q_t, k, v, weights, ahead);
      head.dot(v, keys, out_grad_t, queries, band, score_grads, ahead);
      differentiate_softmax(head, query, queries, key, keys, one_tile ? nullptr : means, weights,
                            score_grads);
      head.beside(grads.bias, query, queries, key, keys, score_grads,
                  [](float grad, float& sum) { sum += grad; });
      const Index spare = (round_up(keys, kWideRows) - keys) * kBlock;
      std::fill_n(weights + keys * kBlock, spare, 0.f);
      std::fill_n(score_grads + keys * kBlock, spare, 0.f);
      multiply_small(
          {weights, kBlock, 1, out_grad, stride, v_grad + key * stride, stride, queries, true},
          keys, stride, ahead, band);
      multiply_small(
          {score_grads, kBlock, 1, q, stride, k_grad + key * stride, stride, queries, true}, keys,
          stride, ahead, band);
      multiply_small({score_grads, 1, kBlock, k, stride, q_grad, stride, keys, key > first},
                     queries, stride, ahead, band.transposed());
    }
    const Matrix q_grad_rows = head.query_rows(grads.q, query, queries);
    for (Index row = 0; row < queries; ++row) store_row(q_grad_rows, row, q_grad + row * stride);
  }
  for (Index key = 0; key < head.keys; ++key) {
    store_row(k_grad_rows, key, k_grad + key * stride, p.scale);
    store_row(v_grad_rows, key, v_grad + key * stride);
  }
}

// A group's heads run side by side, each with its own share of the keys' and values' gradients.
void differentiate_groups(const Attention& p, const AttentionGrads& grads, int threads) {
  const Index width = p.q.matrix.cols, length = p.k.matrix.rows;
  const bool packed = !p.key_offsets.empty();
  const Index side = (packed ? 1 : p.sequences) * length * width;
  const std::unique_ptr<float[]> shares(new float[2 * side]);
  const auto share = [&](const Head& head, Index member, bool of_values) {
    const Index row = packed ? head.key_start : head.sequence * length;
    const Index start = of_values * side + row * width + (head.index + member) * head.size;
    return Matrix{reinterpret_cast<char*>(shares.get() + start), DType::f32, head.keys, head.size,
                  width};
  };
  for_heads(p, p.sequences * p.heads, threads, [&](Index task, Index next) {
    const Head head(p, task);
    differentiate_head(head, {p, next}, grads, share(head, 0, false), share(head, 0, true));
  });
  parallel_for(2 * p.sequences * p.heads / p.group, threads, [&](Index task) {
    const Head head(p, task / 2 * p.group);
    const Matrix target = head.all_keys(task % 2 ? grads.v : grads.k);
    for (Index key = 0; key < head.keys; ++key) {
      for (Index col = 0; col < head.size; col += kLanes) {
        Vec sum{};
        for (Index member = 0; member < p.group; ++member)
          sum += load(share(head, member, task % 2), key, col);
        store(target, key, col, sum);
      }
    }
  });
}

void attention_backward(const Attention& p, const AttentionGrads& grads, int threads) {
  if (p.group > 1) return differentiate_groups(p, grads, threads);
  for_heads(p, p.sequences * p.heads, threads, [&](Index task, Index next) {
    const Head head(p, task);
    differentiate_head(head, {p, next}, grads, head.all_keys(grads.k), head.all_keys(grads.v));
  });
}

}  // namespace
}  // namespace ehat
