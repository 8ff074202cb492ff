// The matrix product behind all three passes of a sliced linear layer.
//
// Each task owns a rectangle of the output and walks the whole depth in fixed steps, so the result
// does not depend on the thread count. Per step, the right operand is packed into panels, and the
// left one meets them in strips.
#pragma once

#include "epilogue.h"
#include "lookahead.h"
#include "microkernel.h"
#include "streaming.h"
#include "swapped.h"

namespace ehat {
namespace {

#if EHAT_LANES == 16 || defined(__aarch64__)
constexpr int kTileRows = 8, kTileVectors = 3;  // 24 sums in 32 registers
#else
constexpr int kTileRows = 6, kTileVectors = 2;  // 12 sums in 16 registers
#endif
constexpr Index kPanelCols = kTileVectors * kLanes;
constexpr Index kLeftStride = kStepWords + 16;  // not a power of two, to spread over cache sets
constexpr Index kLeftRows = 96;                 // are packed at once
// With 8 lanes a panel fits L1, and stays there while many tiles' rows pass. Otherwise those of one
// tile stay, and the panels pass.
constexpr Index kStripRows = kLanes == 8 ? kLeftRows : kTileRows;

// A step's right operand.
struct Panels {
  const float* data;
  Index size, cols, words;
};

// Some rows across all the panels. kInPlace: they are read from the left operand itself.
template <class Dot, bool kInPlace>
__attribute__((noinline)) void multiply_strip(const float* left, Index left_stride, Index rows,
                                              const Panels& right, float* sums, Index sums_stride,
                                              bool accumulate, Lookahead& ahead) {
  constexpr Index kRun = 32;
  const Index stride = kInPlace ? left_stride : kLeftStride;
  const Index tiles = ceil_div(right.cols, kPanelCols) * ceil_div(rows, kTileRows);
  ahead.spread_over(tiles * (right.words / kRun));
  for (Index col = 0; col < right.cols; col += kPanelCols) {
    const Index vectors = ceil_div(right.cols - col, kLanes);
    for (Index row = 0; row < std::min(rows, kStripRows); row += kTileRows) {
      const TileOperands tile{left + row * stride,
                              stride,
                              1,
                              right.data + col / kPanelCols * right.size,
                              kPanelCols,
                              sums + row * sums_stride + col,
                              sums_stride,
                              right.words,
                              accumulate};
      multiply_tile<Dot, kTileRows, kTileVectors, kRun>(tile, vectors, ahead);
    }
  }
}

// Whether a matrix's rows are made of whole words already.
template <class Dot>
bool is_packed(const Matrix& m) {
  return m.dtype == Dot::kDType && m.col_stride == 1 && m.cols % Dot::kPerWord == 0 &&
         m.row_stride % Dot::kPerWord == 0 && reinterpret_cast<std::uintptr_t>(m.data) % 4 == 0;
}

template <class Dot>
void add_row_sums(const float* left, Index rows, Index words, float* totals) {
  for (Index row = 0; row < rows; ++row) {
    Vec sum{};
    for (Index word = 0; word < words; word += kLanes)
      sum = Dot::add(sum, load(left + row * kLeftStride + word), splat(Dot::kOnes));
    totals[row] += sum_lanes(sum);
  }
}

// A step of the depth, for one task's rectangle.
struct DepthStep {
  Rectangle r;
  Matrix left, next_left;  // the last step has no next
  Panels right;
  bool is_first, is_last;
  float* sums;  // between steps; null if there is only one
  Index sums_stride;
  float* left_sums;  // null if they are not wanted
};

// The start of a thread's scratch memory is for the rows in hand, whoever's task they belong to.
constexpr Index rows_scratch(Index sums_stride) {
  return kLeftRows * kLeftStride + kStripRows * sums_stride;
}

// Up to `count` rows of the left operand. After its last come the first of the next step.
Matrix rows_from(const DepthStep& s, Index row, Index count) {
  const Matrix& m = row < s.left.rows ? s.left : s.next_left;
  const Index first = row < s.left.rows ? row : 0;
  return m.block(first, 0, std::min(count, m.rows - first), m.cols);
}

template <class Dot>
void multiply_rows(const Matmul& p, const DepthStep& s, Index first) {
  const Matrix source = s.left.block(first, 0, std::min(kLeftRows, s.r.rows - first), s.left.cols);
  const bool may_stay = kStripRows == kTileRows && is_packed<Dot>(source) && !s.left_sums;
  const Index in_place = may_stay ? source.rows / kTileRows * kTileRows : 0;
  float* const left = scratch(rows_scratch(s.sums_stride));
  const auto left_at = [=](Index line, Index word) { return left + line * kLeftStride + word; };
  if (in_place < source.rows) {
    pack<Dot, Along::depth>(source.block(in_place, 0, source.rows - in_place, source.cols), left_at,
                            kLeftStride);
  }
  for (Index line = 0; line < source.rows; line += kStripRows) {
    const Index row = first + line, rows = std::min(kStripRows, source.rows - line);
    const Rectangle strip{s.r.row + row, s.r.col, rows, s.r.cols};
    const bool is_direct = holds_its_sums(p) && rows % kTileRows == 0;
    float* const sums = is_direct ? reinterpret_cast<float*>(p.out.at(strip.row, strip.col))
                        : s.sums  ? s.sums + row * s.sums_stride
                                  : left_at(kLeftRows, 0);
    const Index stride = is_direct ? p.out.row_stride : s.sums_stride;
    Lookahead ahead;
    for (const Matrix& m : {p.multiplier, p.addend, p.slope, is_direct ? Matrix{} : p.out}) {
      if (m && s.is_last) ahead.add(m.block(strip.row, strip.col, rows, strip.cols));
    }
    if (may_stay) {
      ahead.add(rows_from(s, row + rows, kStripRows));
    } else {
      ahead.add(rows_from(s, first + source.rows, kLeftRows), line / kStripRows,
                ceil_div(source.rows, kStripRows));
    }
    if (line < in_place) {
      multiply_strip<Dot, true>(reinterpret_cast<const float*>(source.at(line, 0)),
                                source.row_stride / Dot::kPerWord, rows, s.right, sums, stride,
                                !s.is_first, ahead);
    } else {
      const float* const packed = left_at(line - in_place, 0);
      multiply_strip<Dot, false>(packed, kLeftStride, rows, s.right, sums, stride, !s.is_first,
                                 ahead);
      if (s.left_sums) add_row_sums<Dot>(packed, rows, s.right.words, s.left_sums + row);
    }
    if (s.is_last && (!is_direct || has_epilogue(p))) finish(p, strip, sums, stride);
  }
}

template <class Dot>
void multiply_rectangle(const Matmul& p, const Rectangle r, int threads) {
  const Index depth = p.left[0].cols, step = step_words<Dot>(depth) * Dot::kPerWord;
  const Index steps_per_term = std::max<Index>(ceil_div(depth, step), 1);
  const Index steps = steps_per_term * static_cast<Index>(p.left.size());
  const Index panel_size = step / Dot::kPerWord * kPanelCols;
  const Index right_size = ceil_div(r.cols, kPanelCols) * panel_size;
  const Index sums_stride = round_up(r.cols, kLanes) | 16, reserved = rows_scratch(sums_stride);
  const Index sums_size = steps > 1 ? round_up(r.rows, kTileRows) * sums_stride : 0;
  float* const right = scratch(reserved + right_size + sums_size) + reserved;
  const auto right_at = [=](Index line, Index word) {
    return right + line / kPanelCols * panel_size + word * kPanelCols + line % kPanelCols;
  };
  const bool sum_left = p.left_sums && r.col == 0;
  float left_sums[kMaxTaskRows] = {};

  const auto part = [&](const std::vector<Matrix>& terms, Index s, Index line, Index lines) {
    const Index start = s % steps_per_term * step;
    if (s == steps) return Matrix{};
    return terms[s / steps_per_term].block(line, start, lines, std::min(step, depth - start));
  };

  for (Index s = 0; s < steps; ++s) {
    const Matrix left = part(p.left, s, r.row, r.rows);
    pack<Dot, Along::lines>(part(p.right, s, r.col, r.cols), right_at, kPanelCols);
    const DepthStep in_hand{r,
                            left,
                            part(p.left, s + 1, r.row, r.rows),
                            {right, panel_size, r.cols, ceil_div(left.cols, Dot::kPerWord)},
                            s == 0,
                            s == steps - 1,
                            steps > 1 ? right + right_size : nullptr,
                            sums_stride,
                            sum_left ? left_sums : nullptr};
    // Where cores differ in speed, the first to run out of rectangles takes some of these rows.
    parallel_for(ceil_div(r.rows, kLeftRows), threads,
                 [&](Index task) { multiply_rows<Dot>(p, in_hand, task * kLeftRows); });
  }
  if (sum_left) store_row(p.left_sums.block(0, r.row, 1, r.rows), 0, left_sums);
}

template <class Dot>
void multiply(const Matmul& p, int threads) {
  const Index rows = p.out.rows, cols = p.out.cols, depth = p.left[0].cols;

  // Panels that pass once for a tile's rows must stay in L2. Wider tasks pack the left less often.
  const Index in_cache = kStripRows > kTileRows
                             ? kMaxTaskCols
                             : l2_cache_bytes() * 7 / 8 / (4 * step_words<Dot>(depth));
  const Index max_cols = std::clamp(in_cache / kPanelCols * kPanelCols, kPanelCols, kMaxTaskCols);
  const Index min_down = ceil_div(rows, kMaxTaskRows);
  const Index min_across = std::max<Index>(ceil_div(cols, max_cols), 1);

  // Of the grids that give each thread as many tasks, take the one that packs the least.
  Index down = 0, across = 0, least = std::numeric_limits<Index>::max();
  for (Index d = min_down; d < min_down + threads; ++d) {
    const Index a = round_up(min_across, threads / std::gcd<Index>(d, threads));
    const Index packed = rows * a + cols * d;
    if (packed < least) least = packed, down = d, across = a;
  }
  const Index task_rows = round_up(ceil_div(rows, down), kTileRows);
  const Index task_cols = round_up(ceil_div(cols, across), kLanes);
  parallel_for(down * across, threads, [&](Index task) {
    const Index row = task / across * task_rows, col = task % across * task_cols;
    if (row >= rows || (col >= cols && task % across > 0)) return;
    multiply_rectangle<Dot>(
        p, {row, col, std::min(task_rows, rows - row), std::min(task_cols, cols - col)}, threads);
  });
}

void matmul(const Matmul& p, int threads) {
  if (p.out.rows == 0 || (p.out.cols == 0 && !p.left_sums)) return;
  threads = useful_threads(p, threads);
  if (suits_streaming(p)) return stream(p, threads);
  if (suits_swapping(p)) return multiply_swapped(p, threads);
  prefer_huge_pages(p.out);
  prefer_huge_pages(p.slope);
#ifdef EHAT_BF16_DOT
  if (p.bf16_inputs) return multiply<Bf16Dot>(p, threads);
#endif
  multiply<Fp32Dot>(p, threads);
}

}  // namespace
}  // namespace ehat
