// Memory that will soon be wanted, fetched a few cache lines at a time amid arithmetic. Asked for
// all at once, the lines would fill the processor's queue of misses, and it would wait as long.
#pragma once

#include "simd.h"

namespace ehat {
namespace {

class Lookahead {
 public:
  // One of so many equal parts of a matrix, which is cut between its runs of adjacent elements.
  void add(Matrix m, Index part = 0, Index parts = 1) {
    if (m.col_stride != 1) m = m.transposed();
    const Index first = m.rows * part / parts, runs = m.rows * (part + 1) / parts - first;
    if (m.col_stride != 1 || runs == 0 || m.cols == 0 || count_ == kMostAreas) return;
    const Index size = size_of(m.dtype);
    areas_[count_++] = {reinterpret_cast<std::uintptr_t>(m.at(first, 0)), m.cols * size,
                        m.row_stride * size, runs};
    lines_ += runs * (ceil_div(m.cols * size, kLineBytes) + 1);
  }

  void spread_over(Index calls) { pace_ = ceil_div(lines_, std::max<Index>(calls, 1)); }

  EHAT_INLINE void operator()() {
    for (Index i = 0; i < pace_; ++i, at_ += kLineBytes) {
      if (at_ >= end_ && !next_run()) return;
      __builtin_prefetch(reinterpret_cast<const void*>(at_));
    }
  }

 private:
  static constexpr int kMostAreas = 7;
  static constexpr Index kLineBytes = 64;
  struct Area {
    std::uintptr_t start;
    Index bytes, stride, runs;
  };

  EHAT_INLINE bool next_run() {
    if (current_ == count_) return false;
    Area& area = areas_[current_];
    at_ = area.start / kLineBytes * kLineBytes, end_ = area.start + area.bytes;
    area.start += area.stride;
    current_ += --area.runs == 0;
    return true;
  }

  Area areas_[kMostAreas];
  int count_ = 0, current_ = 0;
  Index lines_ = 0, pace_ = 0;
  std::uintptr_t at_ = 0, end_ = 0;
};

// For a loop along `row`, which fetches the next one as it goes. The second matrix may be missing.
EHAT_INLINE auto next_rows(const Matrix& first, const Matrix& second, Index row) {
  const Index next = std::min(row + 1, first.rows - 1);
  const Matrix a = first.block(next, 0, 1, 0), b = second ? second.block(next, 0, 1, 0) : a;
  return [=](Index col)
             EHAT_INLINED { __builtin_prefetch(a.at(0, col)), __builtin_prefetch(b.at(0, col)); };
}

}  // namespace
}  // namespace ehat
