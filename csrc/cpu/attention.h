// Attention in tiles, with an online softmax. All arithmetic is fp32.
//
// Score tiles are held as [key][query]. A vector's lanes are then queries, and the softmax needs no
// sums across lanes, which would dominate at the short lengths that encoders see.
#pragma once

#include "dropout.h"
#include "lookahead.h"
#include "microkernel.h"

namespace ehat {
namespace {

constexpr Index kBlock = 96;  // queries or keys in a tile
constexpr Index kWordsPerFetch = 16;

// The entries (i, j) of a tile with -below <= j - i <= above. The others are masked.
struct Band {
  Index below = 1 << 30, above = 1 << 30;

  Band transposed() const { return {above, below}; }
  // The columns, of so many, that some of `count` rows reach.
  std::pair<Index, Index> span(Index row, Index count, Index cols) const {
    const Index first = std::clamp<Index>(row - below, 0, cols);
    return {first, std::clamp(row + count + above, first, cols)};
  }
};

// c[rows][cols] (+)= a * b, on buffers that are padded to whole register tiles. Outside their
// bands, a is zero, and c may be left as it was.
__attribute__((noinline)) void multiply_small(const TileOperands whole, Index rows, Index cols,
                                              Lookahead& ahead, Band of_a, Band of_c = {}) {
  constexpr Index kCols = kWideVectors * kLanes;
  for (Index col = 0; col < cols; col += kCols) {
    const auto [top, bottom] = of_c.transposed().span(col, kCols, rows);
    for (Index row = top / kWideRows * kWideRows; row < bottom; row += kWideRows) {
      const auto [first, last] = of_a.span(row, kWideRows, whole.words);
      TileOperands tile = whole;
      tile.a += row * tile.a_row + first * tile.a_step;
      tile.b += col + first * tile.b_step;
      tile.c += row * tile.c_row + col;
      tile.words = last - first;
      multiply_tile<Fp32Dot, kWideRows, kWideVectors, kWordsPerFetch>(
          tile, ceil_div(cols - col, kLanes), ahead);
    }
  }
}

// One head of one sequence.
struct Head {
  Head(const Attention& problem, Index task)
      : p(problem),
        sequence(task / p.heads),
        index(task % p.heads),
        size(p.q.matrix.cols / p.heads),
        stride(round_up(size, kLanes)),
        dropout(p.dropout, index) {
    const bool packed = !p.query_offsets.empty();
    query_start = packed ? p.query_offsets[sequence] : 0;
    key_start = packed ? p.key_offsets[sequence] : 0;
    queries = packed ? p.query_offsets[sequence + 1] - query_start : p.q.matrix.rows;
    keys = packed ? p.key_offsets[sequence + 1] - key_start : p.k.matrix.rows;
    first_row = packed ? query_start : sequence * queries;
  }

  Matrix query_rows(const Batch& batch, Index first, Index count) const {
    return cut(batch, query_start + first, count, index);
  }
  Matrix key_rows(const Batch& batch, Index first, Index count) const {
    return cut(batch, key_start + first, count, index / p.group);
  }
  Matrix all_queries(const Batch& batch) const { return query_rows(batch, 0, queries); }
  Matrix all_keys(const Batch& batch) const { return key_rows(batch, 0, keys); }
  float* maxima(Index query) const {
    return p.stats + 2 * index * p.stats_stride + first_row + query;
  }
  float* inverse_sums(Index query) const { return maxima(query) + p.stats_stride; }

  // The first block of each operand, over the time of so many of this head's products. A head's
  // rows are too short for the processor to find the next by itself.
  Lookahead fetching(Index products, std::initializer_list<Matrix> operands) const {
    Lookahead ahead;
    // One sequence is in the cache already, and few keys give too little arithmetic to hide behind.
    if (p.sequences == 1 || keys < 2 * kWordsPerFetch) return ahead;
    for (const Matrix& m : operands) ahead.add(m.block(0, 0, std::min(m.rows, kBlock), m.cols));
    const Index tiles = ceil_div(queries, kWideRows) * ceil_div(size, kWideVectors * kLanes);
    ahead.spread_over(products * tiles * (keys / kWordsPerFetch));
    return ahead;
  }

  bool is_real(Index key) const {
    return !p.key_mask || p.key_mask[sequence * p.key_mask_stride + key_start + key];
  }

  // The keys that some query of a block reaches. The last query stands at the last key.
  std::pair<Index, Index> keys_seen(Index query, Index count) const {
    const Index position = query + keys - queries;
    return {std::max<Index>(position - p.reach_back, 0),
            std::min(position + count + p.reach_ahead, keys)};
  }

  // Of the tile [key][query] that starts at these.
  Band band(Index query, Index key) const {
    const Index own = key - (keys - queries) - query;
    return {p.reach_ahead - own, p.reach_back + own};
  }

  // Sets a tile's masked scores to -inf, for a vector of queries and the keys in `span`.
  EHAT_INLINE void mask(float* scores, Index query, Index key, std::pair<Index, Index> span) const {
    const Band own = band(query, key);
    const bool is_whole = span.second <= own.below + 1 && span.first >= kLanes - 1 - own.above;
    for (Index k = span.first; (p.key_mask || !is_whole) && k < span.second; ++k)
      store(scores + k * kBlock, masked(load(scores + k * kBlock), query, key + k));
  }

  // The scores of one key for the queries from `query` on: -inf for those that do not see it.
  EHAT_INLINE Vec masked(Vec scores, Index query, Index key) const {
    if (!is_real(key)) return splat(-kInfinity);
    const Index own_lane = key - (keys - queries) - query;
    const Index low = own_lane - p.reach_ahead, high = own_lane + p.reach_back;
    if (low <= 0 && high >= kLanes) return scores;
    const auto lane = [](Index i) { return static_cast<int>(std::clamp<Index>(i, -1, kLanes)); };
    scores = lane_numbers() < lane(low) ? splat(-kInfinity) : scores;
    return lane_numbers() > lane(high) ? splat(-kInfinity) : scores;
  }

  // Masked keys become zeros, since a weight of zero would not cancel a NaN in them.
  void load_keys(const Batch& batch, Index first, Index count, float factor, float* target) const {
    const Matrix rows = key_rows(batch, first, count);
    for (Index key = 0; key < count; ++key, target += stride) {
      if (is_real(first + key)) {
        load_row(rows, key, target, factor);
      } else {
        std::fill_n(target, stride, 0.f);
      }
    }
  }

  // tile[key][query] = keys[key] . queries[query], for queries from load_transposed.
  void dot(const float* keys, Index key_count, const float* queries, Index query_count, Band band,
           float* tile, Lookahead& ahead) const {
    constexpr Index kRun = 64;  // short sums round less, and the softmax magnifies their errors
    for (Index i = 0; i < size; i += kRun) {
      multiply_small({keys + i, stride, 1, queries + i * kBlock, kBlock, tile, kBlock,
                      std::min(kRun, size - i), i > 0},
                     key_count, query_count, ahead, {}, band);
    }
  }

  // Calls `pair` with each entry of a tile and the bias's entry for it.
  template <typename Pair>
  void beside(const Bias bias, Index query, Index query_count, Index key, Index key_count,
              float* tile, Pair pair) const {
    if (!bias.data) return;
    const Index shift = keys - queries;
    for (Index k = 0; k < key_count; ++k) {
      for (Index q = 0; q < query_count; ++q)
        pair(tile[k * kBlock + q], bias.at(sequence, index, query + q, key + k, shift));
    }
  }
  void add_bias(Index query, Index query_count, Index key, Index key_count, float* tile) const {
    beside(p.bias, query, query_count, key, key_count, tile,
           [](float& score, float bias) { score += bias; });
  }

  const Attention& p;
  const Index sequence, index, size, stride;
  const DropoutMask dropout;
  Index query_start, key_start, queries, keys;
  Index first_row;  // of the batch, counted over all sequences

 private:
  Matrix cut(const Batch& batch, Index first, Index count, Index head) const {
    Matrix rows = batch.matrix.block(first, head * size, count, size);
    rows.data += sequence * batch.batch_stride * size_of(rows.dtype);
    return rows;
  }
};

void load_transposed(const Matrix& rows, float* target) {
  pack<Fp32Dot, Along::lines>(
      rows, [=](Index line, Index word) { return target + word * kBlock + line; }, kBlock);
}

// A vector's worth of each of a tile's `keys` that lie outside the span.
EHAT_INLINE void clear_around(float* tile, std::pair<Index, Index> span, Index keys) {
  for (Index k = 0; k < span.first; ++k) store(tile + k * kBlock, Vec{});
  for (Index k = span.second; k < keys; ++k) store(tile + k * kBlock, Vec{});
}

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
    head.load_keys(p.k, key, keys, p.scale, k);
    head.load_keys(p.v, key, keys, 1, v);
    const Band band = head.band(query, key);
    head.dot(k, keys, q, queries, band, tile, ahead);
    head.add_bias(query, queries, key, keys, tile);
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

// Calls body(task, next) for each of `count` heads or shares of them. Neighbours share cache lines,
// so a thread takes several in a row while that leaves enough to balance the load. The last is its
// own next.
template <class Body>
void for_heads(const Attention& p, Index count, int threads, Body body) {
  const Index run = std::max<Index>(std::min(count / (16 * std::max(threads, 1)), p.heads), 1);
  parallel_for(ceil_div(count, run), threads, [&](Index task) {
    const Index last = std::min(count, (task + 1) * run) - 1;
    for (Index i = task * run; i <= last; ++i) body(i, std::min(i + 1, last));
  });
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
  const Index all_keys = (head.keys + kWideRows) * stride;
  float* const q = scratch(7 * block + 2 * kBlock * kBlock + 2 * all_keys);
  float *const q_t = q + block, *const out_grad = q_t + block, *const out_grad_t = out_grad + block;
  float *const k = out_grad_t + block, *const v = k + block, *const q_grad = v + block;
  float *const weights = q_grad + block, *const score_grads = weights + kBlock * kBlock;
  float *const k_grad = score_grads + kBlock * kBlock, *const v_grad = k_grad + all_keys;
  std::fill_n(k_grad, 2 * all_keys, 0.f);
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
      head.load_keys(p.k, key, keys, p.scale, k);
      head.load_keys(p.v, key, keys, 1, v);
      const Band band = head.band(query, key);
      head.dot(k, keys, q_t, queries, band, weights, ahead);
      head.add_bias(query, queries, key, keys, weights);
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
