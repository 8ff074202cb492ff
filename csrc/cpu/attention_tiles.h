// What both passes of attention share: a head, and its tiles. All arithmetic is fp32.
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
    const Index distance = key - (keys - queries) - query;
    return {p.reach_ahead - distance, p.reach_back + distance};
  }

  // Sets a tile's masked scores to -inf, for a vector of queries and the keys in `span`.
  EHAT_INLINE void mask(float* scores, Index query, Index key, std::pair<Index, Index> span) const {
    const Band in_reach = band(query, key);
    const bool is_whole =
        span.second <= in_reach.below + 1 && span.first >= kLanes - 1 - in_reach.above;
    for (Index k = span.first; (p.key_mask || !is_whole) && k < span.second; ++k)
      store(scores + k * kBlock, masked(load(scores + k * kBlock), query, key + k));
  }

  // The scores of one key for the queries from `query` on: -inf for those that do not see it.
  EHAT_INLINE Vec masked(Vec scores, Index query, Index key) const {
    if (!is_real(key)) return splat(-kInfinity);
    const Index key_lane = key - (keys - queries) - query;
    const Index low = key_lane - p.reach_ahead, high = key_lane + p.reach_back;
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

  // Loads a block of keys into k and v, and gives the tile their scores and the caller its band.
  // Backward needs the very scores that forward had.
  EHAT_INLINE Band score(Index query, Index query_count, Index key, Index key_count,
                         const float* transposed_queries, float* k, float* v, float* tile,
                         Lookahead& ahead) const {
    load_keys(p.k, key, key_count, p.scale, k);
    load_keys(p.v, key, key_count, 1, v);
    const Band in_reach = band(query, key);
    dot(k, key_count, transposed_queries, query_count, in_reach, tile, ahead);
    add_bias(query, query_count, key, key_count, tile);
    return in_reach;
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

}  // namespace
}  // namespace ehat
