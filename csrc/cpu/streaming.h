// The matrix product for a few rows, as in decoding. Reading the weight is then all the cost, so it
// is read once, where it lies, instead of being packed.
#pragma once

#include "epilogue.h"

namespace ehat {
namespace {

constexpr Index kMaxStreamedRows = 16;
constexpr int kStreamRows = 6;
#if EHAT_LANES == 16 || defined(__aarch64__)
constexpr int kStreams = 4;  // weight rows that are read at once: 24 sums in 32 registers
#else
constexpr int kStreams = 2;
#endif
constexpr Index kStreamSumsStride = kMaxTaskCols + kLanes;

// sums[row][line] = x[row] . weight[line], for the first kStreams lines. Lines past the weight's
// end repeat its last one.
template <DType kDType, int kRows>
EHAT_INLINE void dot_lines(const float* x, Index x_stride, Index rows, const Matrix weight,
                           float* sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return dot_lines<kDType, kRows - 1>(x, x_stride, rows, weight, sums);
  }
  const char* lines[kStreams];
  for (int i = 0; i < kStreams; ++i) lines[i] = weight.at(std::min<Index>(i, weight.rows - 1), 0);
  // Rows are too short for the processor to find the next ones by itself.
  const Index ahead = weight.rows >= 2 * kStreams ? kStreams * weight.row_stride : 0;
  Vec totals[kRows][kStreams] = {};
  const auto add = [&](Index at, Index count) __attribute__((always_inline)) {
    Vec values[kStreams];
    EHAT_UNROLL for (int i = 0; i < kStreams; ++i) {
      values[i] = load(lines[i] + at * size_of(kDType), kDType, count);
      __builtin_prefetch(lines[i] + (at + ahead) * size_of(kDType));
    }
    EHAT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec input = load(x + r * x_stride + at);
      EHAT_UNROLL for (int i = 0; i < kStreams; ++i) totals[r][i] += input * values[i];
    }
  };
  Index at = 0;
  for (; at + kLanes <= weight.cols; at += kLanes) add(at, kLanes);
  if (at < weight.cols) add(at, weight.cols - at);
  EHAT_UNROLL for (int r = 0; r < kRows; ++r) {
    EHAT_UNROLL for (int i = 0; i < kStreams; ++i) {
      sums[r * kStreamSumsStride + i] = sum_lanes(totals[r][i]);
    }
  }
}

// For a weight [out][in] whose inputs are adjacent.
template <DType kDType>
void stream_lines(const float* x, Index x_stride, Index rows, const Matrix weight, float* sums) {
  for (Index line = 0; line < weight.rows; line += kStreams) {
    const Matrix rest = weight.block(line, 0, weight.rows - line, weight.cols);
    for (Index row = 0; row < rows; row += kStreamRows) {
      dot_lines<kDType, kStreamRows>(x + row * x_stride, x_stride, rows - row, rest,
                                     sums + row * kStreamSumsStride + line);
    }
  }
}

// For a weight [in][out] whose outputs are adjacent, as GPT-2 stores them.
template <DType kDType>
void stream_columns(const float* x, Index x_stride, Index rows, const Matrix weight, float* sums) {
  constexpr int kDepth = 8;
  for (Index first = 0; first < weight.rows; first += kDepth) {
    const Index ahead = first + 2 * kDepth <= weight.rows ? kDepth * weight.row_stride : 0;
    for (Index col = 0; col < weight.cols; col += kLanes) {
      Vec values[kDepth] = {};
      EHAT_UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i >= weight.rows) break;
        const char* source = weight.at(first + i, col);
        values[i] = load(source, kDType, weight.cols - col);
        __builtin_prefetch(source + ahead * size_of(kDType));
      }
      for (Index row = 0; row < rows; ++row) {
        Vec sum{};
        EHAT_UNROLL for (int i = 0; i < kDepth; ++i) sum +=
            x[row * x_stride + first + i] * values[i];
        float* target = sums + row * kStreamSumsStride + col;
        store(target, load(target) + sum);
      }
    }
  }
}

template <DType kDType>
void stream_rectangle(const Matmul& p, const Rectangle r) {
  const Matrix weight = p.right[0].block(r.col, 0, r.cols, p.left[0].cols);
  const Index x_stride = round_up(weight.cols, 16);
  float* const x = scratch(r.rows * (x_stride + kStreamSumsStride));
  float* const sums = x + r.rows * x_stride;
  std::fill_n(x, r.rows * (x_stride + kStreamSumsStride), 0.f);
  for (Index row = 0; row < r.rows; ++row) load_row(p.left[0], row, x + row * x_stride);
  if (weight.col_stride == 1) {
    stream_lines<kDType>(x, x_stride, r.rows, weight, sums);
  } else {
    stream_columns<kDType>(x, x_stride, r.rows, weight.transposed(), sums);
  }
  finish(p, r, sums, kStreamSumsStride);
}

bool suits_streaming(const Matmul& p) {
  constexpr Index kMaxDepth = 1 << 15;  // bounds the workspace, which holds whole rows
  const Matrix& weight = p.right[0];
  return p.out.rows <= kMaxStreamedRows && p.left.size() == 1 && !p.left_sums &&
         weight.cols <= kMaxDepth && (weight.col_stride == 1 || weight.row_stride == 1);
}

void stream(const Matmul& p, int threads) {
  for_column_runs(p, kLanes, threads, [&](const Rectangle r) {
    if (p.right[0].dtype == DType::f32) return stream_rectangle<DType::f32>(p, r);
    if (p.right[0].dtype == DType::bf16) return stream_rectangle<DType::bf16>(p, r);
    stream_rectangle<DType::f16>(p, r);
  });
}

}  // namespace
}  // namespace ehat
