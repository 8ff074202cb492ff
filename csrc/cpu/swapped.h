// The fp32 matrix product for about a sentence's rows. They are too few to repay packing the
// weight, so the operands change places: the rows are packed as the tile's columns, and the
// weight's elements are broadcast from where they lie. The sums equal the packing product's.
#pragma once

#include "epilogue.h"
#include "microkernel.h"

namespace ehat {
namespace {

constexpr Index kMaxSwappedRows = 192;
constexpr Index kSwapPanel = kWideVectors * kLanes;

// The panels share the fetching of the next lines. At the pace of the reading, lines whose
// stride is a multiple of 4 KiB would all meet in one set of L1.
template <int kLines>
__attribute__((noinline)) void multiply_lines(TileOperands tile, Index rows) {
  const float* next = tile.a + kLines * tile.a_row;
  const Index pace = ceil_div(kLineWords, ceil_div(rows, kSwapPanel));
  const auto fetch = [&]() EHAT_INLINED {
    EHAT_UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(next + i * tile.a_row, 0, 2);
    next += pace;
  };
  for (Index row = 0; row < rows; row += kSwapPanel) {
    multiply_tile<Fp32Dot, kLines, kWideVectors, kLineWords>(tile, ceil_div(rows - row, kLanes),
                                                             fetch);
    tile.b += kSwapPanel * kStepWords;
    tile.c += kSwapPanel;
  }
}

void swap_rectangle(const Matmul& p, const Rectangle r) {
  const Index depth = p.left[0].cols, step = step_words<Fp32Dot>(depth);
  const Index padded_rows = round_up(r.rows, kLanes), sums_stride = round_up(r.cols, kLanes) | 16;
  const Index x_size = round_up(r.rows, kSwapPanel) * kStepWords;
  float* const x = scratch(x_size + 2 * padded_rows * sums_stride);
  float *const by_line = x + x_size, *const sums = by_line + padded_rows * sums_stride;
  const auto x_at = [=](Index row, Index word) {
    return x + (row / kSwapPanel * kStepWords + word) * kSwapPanel + row % kSwapPanel;
  };

  for (Index start = 0; start < depth; start += step) {
    const Index words = std::min(step, depth - start);
    pack<Fp32Dot, Along::lines>(p.left[0].block(0, start, r.rows, words), x_at, kSwapPanel);
    const auto from = [&](Index line) -> TileOperands {
      const auto* weight = reinterpret_cast<const float*>(p.right[0].at(r.col + line, start));
      return {weight,     p.right[0].row_stride,        1,           x,
              kSwapPanel, by_line + line * padded_rows, padded_rows, words,
              start > 0};
    };
    Index line = 0;
    for (; line + kWideRows <= r.cols; line += kWideRows)
      multiply_lines<kWideRows>(from(line), r.rows);
    for (; line < r.cols; ++line) multiply_lines<1>(from(line), r.rows);
  }
  pack<Fp32Dot, Along::lines>(
      {reinterpret_cast<char*>(by_line), DType::f32, r.cols, padded_rows, padded_rows, 1},
      [=](Index line, Index row) { return sums + row * sums_stride + line; }, sums_stride);
  finish(p, r, sums, sums_stride);
}

bool suits_swapping(const Matmul& p) {
  const Matrix& weight = p.right[0];
  return p.out.rows <= kMaxSwappedRows && p.left.size() == 1 && !p.left_sums && !p.bf16_inputs &&
         weight.dtype == DType::f32 && weight.col_stride == 1 && weight.cols > 0;
}

void multiply_swapped(const Matmul& p, int threads) {
  const Index cols = p.out.cols, run = round_up(even_columns(p, threads), kWideRows);
  parallel_for(ceil_div(cols, run), threads, [&](Index task) {
    swap_rectangle(p, {0, task * run, p.out.rows, std::min(run, cols - task * run)});
  });
}

}  // namespace
}  // namespace ehat
