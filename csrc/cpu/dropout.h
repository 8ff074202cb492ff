// Dropout masks are a hash of (seed, stream, row, column): backward recomputes them, and no order
// of evaluation changes them. The Triton kernels use the same hash.
#pragma once

#include "storage.h"

namespace ehat {
namespace {

// Wellons's "lowbias32" integer hash.
EHAT_INLINE Bits mix(Bits x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

EHAT_INLINE Bits same_in_lanes(Index value) { return Bits{} + static_cast<std::uint32_t>(value); }
EHAT_INLINE Bits counting_from(Index first) { return same_in_lanes(first) + (Bits)lane_numbers(); }

class DropoutMask {
 public:
  explicit DropoutMask(const Dropout& dropout, Index stream = 0)
      : low_(static_cast<std::uint32_t>(dropout.seed)),
        high_(static_cast<std::uint32_t>((dropout.seed >> 32) + stream * kOdd)),
        threshold_(static_cast<std::int32_t>(dropout.rate * 0x1p24f)),
        boost_(dropout.rate < 1 ? 1 / (1 - dropout.rate) : 0) {}

  EHAT_INLINE Bits row_keys(Bits rows) const { return mix(mix(rows + low_) ^ high_); }

  // 0 where an element is dropped, 1 / (1 - rate) where it is kept.
  EHAT_INLINE Vec factors(Bits row_keys, Bits cols) const {
    if (threshold_ == 0) return splat(1);
    return (IntVec)(mix(row_keys ^ cols * kOdd) >> 8) >= threshold_ ? splat(boost_) : Vec{};
  }

 private:
  static constexpr std::uint32_t kOdd = 0x9e3779b9u;
  std::uint32_t low_, high_;
  std::int32_t threshold_;
  float boost_;
};

void dropout_rows(const Matrix x, const Matrix out, const DropoutMask mask, Index first,
                  Index last) {
  for (Index row = first; row < last; ++row) {
    const Bits key = mask.row_keys(same_in_lanes(row));
    for (Index col = 0; col < x.cols; col += kLanes)
      store(out, row, col, load(x, row, col) * mask.factors(key, counting_from(col)));
  }
}

void dropout(const Matrix& x, const Matrix& out, const Dropout& dropout, int threads) {
  for_row_runs(x, threads, [&](Index first, Index last) {
    dropout_rows(x, out, DropoutMask(dropout), first, last);
  });
}

}  // namespace
}  // namespace ehat
