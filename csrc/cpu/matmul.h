// The matrix product behind all three passes of a sliced linear layer.
//
// Each task owns a rectangle of the output and walks the whole depth in fixed steps, so the result
// does not depend on the thread count. Per step, the right operand is packed to stay in L2 while
// strips of the left one pass through L1.
#pragma once

#include "epilogue.h"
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
constexpr Index kLeftRows = 96;

// A step's right operand.
struct Panels {
  const float* data;
  Index size, cols, words;
};

// One tile's rows, across all the panels. kInPlace: they are read from the left operand itself.
template <class Dot, bool kInPlace>
__attribute__((noinline)) void multiply_strip(const float* left, Index left_stride,
                                              const Panels& right, float* sums, Index sums_stride,
                                              bool accumulate) {
  for (Index col = 0; col < right.cols; col += kPanelCols) {
    const TileOperands tile{left,        kInPlace ? left_stride : kLeftStride,
                            1,           right.data + col / kPanelCols * right.size,
                            kPanelCols,  sums + col,
                            sums_stride, right.words,
                            accumulate,  left + kTileRows * left_stride,
                            kLineWords};
    const Index vectors = ceil_div(right.cols - col, kLanes);
    if (kInPlace && col == 0) {
      multiply_tile<Dot, kTileRows, kTileVectors, true>(tile, vectors);
    } else {
      multiply_tile<Dot, kTileRows, kTileVectors>(tile, vectors);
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

template <class Dot>
void multiply_rectangle(const Matmul& p, const Rectangle r) {
  const Index depth = p.left[0].cols, step = step_words<Dot>(depth) * Dot::kPerWord;
  const Index steps_per_term = std::max<Index>(ceil_div(depth, step), 1);
  const Index steps = steps_per_term * static_cast<Index>(p.left.size());
  const Index panel_size = step / Dot::kPerWord * kPanelCols;
  const Index right_size = ceil_div(r.cols, kPanelCols) * panel_size;
  const Index sums_stride = round_up(r.cols, kLanes) | 16;
  const Index sums_rows = steps > 1 ? round_up(r.rows, kTileRows) : kTileRows;
  float* const left = scratch(kLeftRows * kLeftStride + right_size + sums_rows * sums_stride);
  float* const right = left + kLeftRows * kLeftStride;
  const auto left_at = [=](Index line, Index word) { return left + line * kLeftStride + word; };
  const auto right_at = [=](Index line, Index word) {
    return right + line / kPanelCols * panel_size + word * kPanelCols + line % kPanelCols;
  };
  const bool sum_left = p.left_sums && r.col == 0, in_output = holds_its_sums(p);
  float left_sums[kMaxTaskRows] = {};

  for (Index s = 0; s < steps; ++s) {
    const Index term = s / steps_per_term, start = s % steps_per_term * step;
    const Index count = std::min(step, depth - start), words = ceil_div(count, Dot::kPerWord);
    pack<Dot, Along::lines>(p.right[term].block(r.col, start, r.cols, count), right_at, kPanelCols);
    const Panels panels{right, panel_size, r.cols, words};
    const Matrix source = p.left[term].block(r.row, start, r.rows, count);
    const Index in_place = is_packed<Dot>(source) && !sum_left ? r.rows / kTileRows * kTileRows : 0;
    for (Index row = 0; row < r.rows; row += kTileRows) {
      const Index rows = std::min<Index>(kTileRows, r.rows - row);
      const Rectangle strip{r.row + row, r.col, rows, r.cols};
      const bool is_direct = in_output && rows == kTileRows, is_last = s == steps - 1;
      float* const sums = is_direct ? reinterpret_cast<float*>(p.out.at(strip.row, r.col))
                                    : right + right_size + (steps > 1 ? row * sums_stride : 0);
      const Index stride = is_direct ? p.out.row_stride : sums_stride;
      if (is_last) prefetch_epilogue(p, strip);
      if (row < in_place) {
        multiply_strip<Dot, true>(reinterpret_cast<const float*>(source.at(row, 0)),
                                  source.row_stride / Dot::kPerWord, panels, sums, stride, s > 0);
      } else {
        const Index line = (row - in_place) % kLeftRows;
        const Matrix next = source.block(row, 0, std::min(kLeftRows, r.rows - row), count);
        if (line == 0) pack<Dot, Along::depth>(next, left_at, kLeftStride);
        multiply_strip<Dot, false>(left_at(line, 0), kLeftStride, panels, sums, stride, s > 0);
        if (sum_left) add_row_sums<Dot>(left_at(line, 0), rows, words, left_sums + row);
      }
      if (is_last && (!is_direct || has_epilogue(p))) finish(p, strip, sums, stride);
    }
  }
  if (sum_left) store_row(p.left_sums.block(0, r.row, 1, r.rows), 0, left_sums);
}

template <class Dot>
void multiply(const Matmul& p, int threads) {
  const Index rows = p.out.rows, cols = p.out.cols, depth = p.left[0].cols;

  // L3 keeps up with tiles of 8 lanes, so wider tasks pay there, which pack the left less often.
  const Index right_bytes = l2_cache_bytes() * (kLanes == 8 ? 12 : 5) / 8;
  const Index in_cache = right_bytes / (4 * step_words<Dot>(depth));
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
        p, {row, col, std::min(task_rows, rows - row), std::min(task_cols, cols - col)});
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
