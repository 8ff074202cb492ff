// What happens to a matrix product's sums on their way out.
#pragma once

#include "activation.h"
#include "storage.h"

namespace ehat {
namespace {

// These two bound a thread's workspace, at about 9 MiB.
constexpr Index kMaxTaskRows = 2304, kMaxTaskCols = 768;

struct Rectangle {
  Index row, col, rows, cols;
};

// Whether the sums can gather in the output, where the tiles hide the wait for its memory.
bool holds_its_sums(const Matmul& p) {
  return p.out.dtype == DType::f32 && p.out.cols % kLanes == 0 &&
         reinterpret_cast<std::uintptr_t>(p.out.data) % 4 == 0 && p.out.data != p.addend.data &&
         p.out.data != p.multiplier.data;
}

bool has_epilogue(const Matmul& p) {
  return p.bias || p.multiplier || p.addend || p.activation != Activation::none;
}

// Applies the epilogue to finished sums and writes them out. Each part is a short loop of its own,
// over a row that stays in L1.
void finish(const Matmul& p, const Rectangle r, const float* sums, Index sums_stride) {
  const auto part = [&](const Matrix& m) { return m ? m.block(r.row, r.col, r.rows, r.cols) : m; };
  const Matrix out = part(p.out), slope = part(p.slope);
  const Matrix multiplier = part(p.multiplier), addend = part(p.addend);
  const bool is_plain = p.activation == Activation::none && !multiplier && !addend;
  alignas(64) float bias[kMaxTaskCols], values[kMaxTaskCols], slopes[kMaxTaskCols];
  std::fill_n(bias, round_up(r.cols, kLanes), 0.f);
  if (p.bias) load_row(p.bias.block(0, r.col, 1, r.cols), 0, bias);
  for (Index row = 0; row < r.rows; ++row) {
    const float* const row_sums = sums + row * sums_stride;
    const auto biased = [&](Index col)
                            EHAT_INLINED { return load(row_sums + col) + load(bias + col); };
    if (is_plain) {
      write_row(out, row, biased);
      continue;
    }
    for (Index col = 0; col < r.cols; col += kLanes) store(values + col, biased(col));
    if (p.activation != Activation::none) {
      activate_row(p.activation, values, slope ? slopes : nullptr, r.cols);
      if (slope) store_row(slope, row, slopes);
    }
    if (multiplier) {
      read_row(multiplier, row,
               [&](Index col, Vec x) EHAT_INLINED { store(values + col, load(values + col) * x); });
    }
    if (addend) add_row(addend, row, values);
    store_row(out, row, values);
  }
}

// Less than this much work is done before another thread has woken.
int useful_threads(const Matmul& p, int threads) {
  constexpr double kWorkPerThread = 1 << 18;
  const double work =
      static_cast<double>(std::max(p.out.rows, kLanes)) * p.out.cols * p.left[0].cols;
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
}

// The fewest columns that give each thread as many tasks.
Index even_columns(const Matmul& p, int threads) {
  return ceil_div(p.out.cols, round_up(ceil_div(p.out.cols, kMaxTaskCols), threads));
}

}  // namespace
}  // namespace ehat
