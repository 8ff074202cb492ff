// Attention's forward pass, with an online softmax.
#pragma once

#include "attention_tiles.h"

namespace ehat {
namespace {

// Turns a tile of scores into unnormalised weights and updates each query's running maximum and
// sum. `rescale` receives the factor by which earlier tiles' results shrink.
void soften(const Head& head, Index query, Index queries, Index key, Index keys, float* tile,
            float* maxima, float* sums, float* rescale) {
  const DropoutMask dropout = head.dropout;
  for (Index q = 0; q < queries; q += kLanes) {
    const auto span = head.band(query, key).transposed().span(q, kLanes, keys);
    head.mask(tile + q, query + q, key, span);
    clear_around(tile + q, span, keys);
    Vec maximum = load(maxima + q);
    for (Index k = span.first; k < span.second; ++k) {
      const Vec scores = load(tile + k * kBlock + q);
      maximum = scores > maximum ? scores : maximum;
    }
    const Vec shrink = exp_nonpositive(load(maxima + q) - maximum);
    const Bits row_keys = dropout.row_keys(counting_from(head.first_row + query + q));
    Vec sum = load(sums + q) * shrink;
    for (Index k = span.first; k < span.second; ++k) {
      const Vec weights = exp_nonpositive(load(tile + k * kBlock + q) - maximum);
      sum += weights;
      store(tile + k * kBlock + q, weights * dropout.factors(row_keys, same_in_lanes(key + k)));
    }
    store(maxima + q, maximum);
    store(sums + q, sum);
    store(rescale + q, shrink);
  }
}

void attend(const Head& head, Index query, Lookahead& ahead) {
  const Attention& p = head.p;
  const Index queries = std::min(kBlock, head.queries - query);
  const Index stride = head.stride, block = kBlock * stride;
  float* const q = scratch(4 * block + kBlock * kBlock);
  float *const k = q + block, *const v = k + block, *const out = v + block;
  float* const tile = out + block;
  float maxima[kBlock], sums[kBlock] = {}, rescale[kBlock];
  // A finite start keeps -inf - -inf out of rows that have seen no key yet.
  std::fill_n(maxima, kBlock, std::numeric_limits<float>::lowest());

  load_transposed(head.query_rows(p.q, query, queries), q);
  const auto [first, last] = head.keys_seen(query, queries);
  if (first >= last) std::fill_n(out, block, 0.f);
  for (Index key = first; key < last; key += kBlock) {
    const Index keys = std::min(kBlock, last - key);
    const Band band = head.score(query, queries, key, keys, q, k, v, tile, ahead);
    soften(head, query, queries, key, keys, tile, maxima, sums, rescale);
    for (Index row = 0; key > first && row < queries; ++row) {
      for (Index i = row * stride; i < (row + 1) * stride; i += kLanes)
        store(out + i, load(out + i) * rescale[row]);
    }
    multiply_small({tile, 1, kBlock, v, stride, out, stride, keys, key > first}, queries, stride,
                   ahead, band.transposed());
  }
  const Matrix result = head.query_rows(p.out, query, queries);
  for (Index row = 0; row < queries; ++row) {
    const float inverse = sums[row] == 0 ? 0 : 1 / sums[row];
    *head.maxima(query + row) = maxima[row];
    *head.inverse_sums(query + row) = inverse;
    store_row(result, row, out + row * stride, inverse);
  }
}

// A decoding step. A tile would spend all lanes but one on queries that do not exist.
void attend_alone(const Head& head) {
  const Attention& p = head.p;
  const auto [first, last] = head.keys_seen(0, 1);
  const Index count = std::max<Index>(last - first, 0), padded = round_up(count, kLanes);
  float* const q = scratch(2 * head.stride + padded);
  float *const out = q + head.stride, *const weights = out + head.stride;
  load_row(head.query_rows(p.q, 0, 1), 0, q);
  std::fill_n(out, head.stride, 0.f);
  std::fill_n(weights, padded, -kInfinity);
  const Matrix keys = head.key_rows(p.k, first, count), values = head.key_rows(p.v, first, count);

  float maximum = std::numeric_limits<float>::lowest();
  for (Index key = 0; key < count; ++key) {
    if (!head.is_real(first + key)) continue;
    Vec sum{};
    for (Index col = 0; col < head.size; col += kLanes)
      sum += load(keys, key, col) * p.scale * load(q + col);
    weights[key] = sum_lanes(sum);
    head.add_bias(0, 1, first + key, 1, weights + key);
    maximum = std::max(maximum, weights[key]);
  }
  Vec sums{};
  for (Index key = 0; key < padded; key += kLanes) {
    store(weights + key, exp_nonpositive(load(weights + key) - maximum));
    sums += load(weights + key);
  }
  for (Index key = 0; key < count; ++key) {
    for (Index col = 0; col < head.size && head.is_real(first + key); col += kLanes)
      store(out + col, load(out + col) + weights[key] * load(values, key, col));
  }
  const float sum = sum_lanes(sums), inverse = sum == 0 ? 0 : 1 / sum;
  *head.maxima(0) = maximum;
  *head.inverse_sums(0) = inverse;
  store_row(head.query_rows(p.out, 0, 1), 0, out, inverse);
}

void attention_forward(const Attention& p, int threads) {
  // With few heads in the batch, each one's query blocks are dealt out among several tasks.
  const Index heads = p.sequences * p.heads;
  const Index shares = ceil_div(2 * threads, std::max<Index>(heads, 1));
  const bool is_step = p.query_offsets.empty() && p.q.matrix.rows == 1 && p.dropout.rate == 0;
  for_heads(p, heads * shares, threads, [&](Index task, Index next_task) {
    const Head head(p, task / shares);
    if (is_step) return task % shares ? void() : attend_alone(head);
    const Head next(p, next_task / shares);
    Lookahead ahead = head.fetching(2, {head.all_queries(p.out), next.all_queries(p.q),
                                        next.all_keys(p.k), next.all_keys(p.v)});
    for (Index query = task % shares * kBlock; query < head.queries; query += shares * kBlock)
      attend(head, query, ahead);
  });
}

}  // namespace
}  // namespace ehat
