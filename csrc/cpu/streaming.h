// The matrix product for a few rows, as in decoding. Reading the weight is then all the cost, so it
// is read once, where it lies, instead of being packed.
#pragma once

#include "epilogue.h"

namespace ehat {
namespace {

constexpr int kStreams = 4;  // weight rows that are read at once
#if EHAT_LANES == 16 || defined(__aarch64__)
constexpr int kStreamRows = 6;  // 24 sums in 32 registers
#else
constexpr int kStreamRows = 3;
#endif
constexpr Index kStreamDepth = 768;  // so that the weight's rows stay in L1 between passes
constexpr Index kStreamRun = 32;     // inputs between fetches
constexpr Index kStreamSumsStride = kMaxTaskCols + kLanes;

// Four rows of a weight.
struct Lines {
  const char* start[kStreams];
  Index apart, depth;
  Index next, pace;            // the byte of each to fetch next, and its step after a fetch
  const char* only = nullptr;  // the start of the only one that this pass fetches from
};

// sums[i * apart] += the sum of the lanes of totals[i]
EHAT_INLINE void add_lane_sums(const Vec (&totals)[kStreams], float* sums, Index apart) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  Vec a = totals[0], b = totals[1], c = totals[2], d = totals[3];
  exchange<1>(a, b, kAll), exchange<1>(c, d, kAll);
  a += b, c += d;
  exchange<2>(a, c, kAll);
  a += c;
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4], total{};
  std::memcpy(parts, &a, sizeof a);
  EHAT_UNROLL for (const Four part : parts) total += part;
  EHAT_UNROLL for (int i = 0; i < kStreams; ++i) sums[i * apart] += total[i];
}

// One pass over the lines, which adds their products with kRows rows of x to the sums.
template <DType kDType, int kRows, bool kInTurns>
EHAT_INLINE void dot_lines(const float* x, Index x_stride, Index rows, Lines& lines, float* sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return dot_lines<kDType, kRows - 1, kInTurns>(x, x_stride, rows, lines, sums);
  }
  Vec totals[kRows][kStreams] = {};
  const auto add = [&](Index at, Index count) EHAT_INLINED {
    Vec inputs[kRows];
    EHAT_UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = load(x + r * x_stride + at);
    EHAT_UNROLL for (int i = 0; i < kStreams; ++i) {
      const Vec values = load(lines.start[i] + at * size_of(kDType), kDType, count);
      EHAT_UNROLL for (int r = 0; r < kRows; ++r) totals[r][i] += inputs[r] * values;
    }
  };
  Index at = 0;
  for (; at + kStreamRun <= lines.depth; at += kStreamRun) {
    if constexpr (kInTurns) {
      __builtin_prefetch(lines.only + lines.next, 0, 2), lines.next += lines.pace;
    } else {
      for (Index i = 0; i < kStreamRun * size_of(kDType) / 64; ++i, lines.next += lines.pace) {
        EHAT_UNROLL for (const char* line : lines.start)
            __builtin_prefetch(line + lines.next, 0, 2);
      }
    }
#pragma GCC unroll 1  // or 16 registers would not hold the sums
    for (Index i = at; i < at + kStreamRun; i += kLanes) add(i, kLanes);
  }
  for (; at + kLanes <= lines.depth; at += kLanes) add(at, kLanes);
  if (at < lines.depth) add(at, lines.depth - at);
  EHAT_UNROLL for (int r = 0; r < kRows; ++r)
      add_lane_sums(totals[r], sums + r * kStreamSumsStride, lines.apart);
}

// For a weight [out][in] whose inputs are adjacent. Lines past its end repeat its last one. The
// passes over some lines share the fetching of those after them. kInTurns: they are so many that
// each fetches from only one line, which spares the loop most of those instructions.
template <DType kDType, bool kInTurns>
__attribute__((noinline)) void stream_lines(const float* x, Index x_stride, Index rows,
                                            const Matrix weight, float* sums) {
  const Index passes = ceil_div(rows, kStreamRows), count = ceil_div(weight.rows, kStreams);
  // Far apart, the lines make four long streams, which a processor reads half as fast again.
  const bool waits_for_memory = passes <= 2;
  const Index apart = waits_for_memory ? count : 1, hop = waits_for_memory ? 1 : kStreams;
  const Index steps =
      waits_for_memory ? 1 : std::max<Index>(ceil_div(weight.cols, kStreamDepth), 1);
  const Index step = round_up(ceil_div(weight.cols, steps), kStreamRun);
  const Index next = hop * weight.row_stride * size_of(kDType), turn_passes = passes / kStreams;
  for (Index start = 0; start < weight.cols; start += step) {
    const Index depth = std::min(step, weight.cols - start);
    const Index fetches = std::max<Index>(depth / kStreamRun * turn_passes, 1);
    const Index pace =
        kInTurns ? ceil_div(depth * size_of(kDType) + 64, fetches) : ceil_div(64, passes);
    for (Index line = 0; line < count * hop; line += hop) {
      Lines lines{{}, apart, depth, next, pace};
      for (int i = 0; i < kStreams; ++i)
        lines.start[i] = weight.at(std::min(line + i * apart, weight.rows - 1), start);
      for (Index row = 0, turns = 0; row < rows; row += kStreamRows) {
        if (kInTurns && row == turns * turn_passes * kStreamRows)
          lines.only = lines.start[turns++ % kStreams], lines.next = next;
        dot_lines<kDType, kStreamRows, kInTurns>(x + row * x_stride + start, x_stride, rows - row,
                                                 lines, sums + row * kStreamSumsStride + line);
      }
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

// Takes runs of columns until none is left. They shrink to `least`, so that threads of unlike speed
// end together.
template <DType kDType>
void stream_runs(const Matmul& p, std::atomic<Index>& claimed, int threads, Index least) {
  const Index rows = p.out.rows, depth = p.left[0].cols, x_stride = round_up(depth, 16) | 16;
  float* const x = scratch(rows * (x_stride + kStreamSumsStride));
  float* const sums = x + rows * x_stride;
  for (Index row = 0; row < rows; ++row) {
    std::fill(x + row * x_stride + depth, x + (row + 1) * x_stride, 0.f);
    load_row(p.left[0], row, x + row * x_stride);
  }
  for (Index col = claimed; col < p.out.cols; col = claimed) {
    const Index rest = p.out.cols - col, share = std::max(rest * 3 / (4 * threads), least);
    const Index cols = std::min({round_up(share, kLanes), kMaxTaskCols, rest});
    if (!claimed.compare_exchange_weak(col, col + cols)) continue;
    for (Index row = 0; row < rows; ++row)
      std::fill_n(sums + row * kStreamSumsStride, round_up(cols, kLanes), 0.f);
    const Matrix weight = p.right[0].block(col, 0, cols, depth);
    if (weight.col_stride == 1 && rows >= 3 * kStreams * kStreamRows) {
      stream_lines<kDType, true>(x, x_stride, rows, weight, sums);
    } else if (weight.col_stride == 1) {
      stream_lines<kDType, false>(x, x_stride, rows, weight, sums);
    } else {
      stream_columns<kDType>(x, x_stride, rows, weight.transposed(), sums);
    }
    finish(p, {0, col, rows, cols}, sums, kStreamSumsStride);
  }
}

// With wide vectors it stays ahead for a whole sentence, whose rows need no padding here.
Index most_streamed_rows(const Matmul& p) {
  if (kLanes < 8 || p.right[0].col_stride != 1) return 16;
#ifdef EHAT_BF16_DOT
  if (p.bf16_inputs) return 32;  // the packing product's arithmetic is then twice as fast
#endif
  return 56;
}

bool suits_streaming(const Matmul& p) {
  constexpr Index kMaxInputs = 1 << 19;  // bounds the workspace, which holds them all
  const Matrix& weight = p.right[0];
  return p.out.rows <= most_streamed_rows(p) && p.left.size() == 1 && !p.left_sums &&
         p.out.rows * weight.cols <= kMaxInputs &&
         (weight.col_stride == 1 || weight.row_stride == 1);
}

void stream(const Matmul& p, int threads) {
  // A transposed weight's rows would be cut too short.
  const Index least = p.right[0].col_stride == 1 ? 16 : even_columns(p, threads);
  const DType dtype = p.right[0].dtype;
  const auto runs = dtype == DType::f32    ? stream_runs<DType::f32>
                    : dtype == DType::bf16 ? stream_runs<DType::bf16>
                                           : stream_runs<DType::f16>;
  std::atomic<Index> claimed{0};
  parallel_for(threads, threads, [&](Index) { runs(p, claimed, threads, least); });
}

}  // namespace
}  // namespace ehat
