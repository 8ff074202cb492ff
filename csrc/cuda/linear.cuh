// A sliced linear layer for a few rows, where the time goes into streaming the weight once.
//
// A block owns eight output features, and stages the inputs in shared memory as fp32, so they may
// have any dtype and strides.
#pragma once

#include "common.cuh"

namespace ehat {

constexpr int kMaxRows = 4;  // more would be bound by shared memory, and belong on tensor cores
constexpr int kChunk = 1024;
constexpr int kLinearWarps = 8, kLinearThreads = kLinearWarps * kWarp;

enum class Activation { none, gelu, gelu_tanh, relu, silu };

struct Projection {
  const void* weight;
  Index weight_stride;  // the other one is 1
  Array bias;           // may be null
  Index bias_stride;
  Array out;  // contiguous, at capacity
};

struct Linear {
  Array x;
  Index x_row_stride, x_col_stride;
  Projection projections[3];
  Size rows, out_features, in_features;
  Activation activation;
};

__device__ inline float activate(float x, Activation activation) {
  if (activation == Activation::gelu) return 0.5f * x * erfcf(-0.70710678f * x);
  if (activation == Activation::gelu_tanh)
    return 0.5f * x * (1.f + tanhf(0.79788456f * x * (1.f + 0.044715f * x * x)));
  if (activation == Activation::silu) return x / (1.f + expf(-x));
  return activation == Activation::relu && x <= 0.f ? 0.f : x;
}

// Constant indices keep the argument out of local memory. As a function, this would make nvcc
// forget that the weight is in global memory.
#define EHAT_OWN_PROJECTION(p) \
  (blockIdx.y == 0 ? p.projections[0] : blockIdx.y == 1 ? p.projections[1] : p.projections[2])

template <int kRows>
__device__ inline void stage_inputs(const Linear& p, int rows, int start, int depth,
                                    float (&inputs)[kRows][kChunk]) {
  __syncthreads();
  for (int i = threadIdx.x; i < kRows * kChunk; i += kLinearThreads) {
    const int row = i / kChunk, col = start + i % kChunk;
    inputs[row][i % kChunk] =
        row < rows && col < depth ? p.x.load(row * p.x_row_stride + col * p.x_col_stride) : 0.f;
  }
  __syncthreads();
}

__device__ inline void finish(const Linear& p, const Projection& projection, int row, int feature,
                              float total) {
  if (projection.bias.data != nullptr)
    total += projection.bias.load(feature * projection.bias_stride);
  projection.out.store(Index{row} * p.out_features.capacity + feature,
                       activate(total, p.activation));
}

// For a weight whose input features are adjacent. A warp reads one of its rows in 16-byte loads.
template <class Weight, int kRows>
__global__ void __launch_bounds__(kLinearThreads) linear_kernel(const Linear p) {
  constexpr int kRun = 16 / sizeof(Weight);
  constexpr int kRuns = kChunk / (kWarp * kRun);
  __shared__ float inputs[kRows][kChunk];

  const int rows = p.rows.get(), features = p.out_features.get(), depth = p.in_features.get();
  const int thread = threadIdx.x, lane = thread % kWarp, first = blockIdx.x * kLinearWarps;
  if (first >= features) return;
  const Projection projection = EHAT_OWN_PROJECTION(p);
  const int feature = first + thread / kWarp;
  const bool exists = feature < features;  // the other warps still help to stage the inputs
  const Weight* weights = static_cast<const Weight*>(projection.weight) +
                          (exists ? feature : 0) * projection.weight_stride;

  float sums[kRows] = {};
  for (int start = 0; start < depth; start += kChunk) {
    float values[kRuns][kRun];  // loaded first, so that they are in flight during the staging
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int col = start + (run * kWarp + lane) * kRun;
      load_run(weights + col, exists ? depth - col : 0, values[run]);
    }
    stage_inputs(p, rows, start, depth, inputs);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          sums[row] += values[run][i] * inputs[row][(run * kWarp + lane) * kRun + i];
      }
    }
  }

  float total = 0;  // lane r finishes row r
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = group_sum<kWarp>(sums[row]);
    if (lane == row) total = sum;
  }
  if (exists && lane < rows) finish(p, projection, lane, feature, total);
}

// For a weight whose output features are adjacent, as GPT-2's. Two threads read the block's eight
// features of one input, so the block walks down 128 inputs at a time.
template <class Weight, int kRows>
__global__ void __launch_bounds__(kLinearThreads) transposed_linear_kernel(const Linear p) {
  constexpr int kRun = kLinearWarps / 2, kInputsAtOnce = kLinearThreads / 2;
  constexpr int kRuns = kChunk / kInputsAtOnce;
  __shared__ float inputs[kRows][kChunk], partial[kLinearWarps][kRows][kLinearWarps];

  const int rows = p.rows.get(), features = p.out_features.get(), depth = p.in_features.get();
  const int thread = threadIdx.x, first = blockIdx.x * kLinearWarps, offset = thread % 2 * kRun;
  if (first >= features) return;
  const Projection projection = EHAT_OWN_PROJECTION(p);
  const Weight* weights = static_cast<const Weight*>(projection.weight) + first + offset;

  float sums[kRows][kRun] = {};
  for (int start = 0; start < depth; start += kChunk) {
    float values[kRuns][kRun];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int col = start + run * kInputsAtOnce + thread / 2;
      const int count = col < depth ? features - first - offset : 0;
      load_run(weights + col * projection.weight_stride, count, values[run]);
    }
    stage_inputs(p, rows, start, depth, inputs);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          sums[row][i] += values[run][i] * inputs[row][run * kInputsAtOnce + thread / 2];
      }
    }
  }

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float sum = group_sum<kWarp, 2>(sums[row][i]);
      if (thread % kWarp < 2) partial[thread / kWarp][row][offset + i] = sum;
    }
  }
  __syncthreads();
  const int row = thread / kLinearWarps, feature = thread % kLinearWarps;
  if (row >= rows || first + feature >= features) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kLinearWarps; ++warp) total += partial[warp][row][feature];
  finish(p, projection, row, first + feature, total);
}

template <class Weight, int kRows>
auto kernel_for(bool is_transposed) {
  return is_transposed ? transposed_linear_kernel<Weight, kRows> : linear_kernel<Weight, kRows>;
}

inline void linear(const Linear& p, int projections, DType weight_dtype, bool is_transposed,
                   Target target) {
  const int rows = p.rows.capacity;
  if (rows > kMaxRows) throw std::invalid_argument("the CUDA linear kernel takes up to 4 rows");
  const dim3 grid((p.out_features.capacity + kLinearWarps - 1) / kLinearWarps, projections);
  with_type(weight_dtype, [&](auto element) {
    using Weight = decltype(element);
    auto kernel = kernel_for<Weight, kMaxRows>(is_transposed);
    if (rows <= 1) kernel = kernel_for<Weight, 1>(is_transposed);
    launch(kernel, grid, kLinearThreads, p, target);
  });
}

}  // namespace ehat
