// A sliced linear layer for a few rows, where the time goes into streaming the weight once.
//
// A warp owns one output feature and reads that row of the weight in 16-byte loads. The block
// stages the inputs in shared memory as fp32, so they may have any dtype and strides.
#pragma once

#include "common.cuh"

namespace ehat {

constexpr int kMaxRows = 16;
constexpr int kLinearWarps = 8;

enum class Activation { none, gelu, gelu_tanh, relu };

struct Projection {
  const void* weight;  // its input features are adjacent
  Index weight_stride;
  Array bias;  // may be null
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
  return activation == Activation::relu && x <= 0.f ? 0.f : x;
}

template <class Weight, int kRows>
__global__ void __launch_bounds__(kLinearWarps* kWarp) linear_kernel(const Linear p) {
  constexpr int kRun = 16 / sizeof(Weight);
  constexpr int kChunk = kRows <= 4 ? 1024 : 512, kRuns = kChunk / (kWarp * kRun);
  __shared__ float inputs[kRows][kChunk];

  const int rows = p.rows.get(), features = p.out_features.get(), depth = p.in_features.get();
  const int thread = threadIdx.x, lane = thread % kWarp, first = blockIdx.x * kLinearWarps;
  if (first >= features) return;
  // Constant indices keep the argument out of local memory.
  const Projection own = blockIdx.y == 0   ? p.projections[0]
                         : blockIdx.y == 1 ? p.projections[1]
                                           : p.projections[2];
  const int feature = first + thread / kWarp;
  const bool exists = feature < features;  // the other warps still help to stage the inputs
  const Weight* weights =
      static_cast<const Weight*>(own.weight) + (exists ? feature : 0) * own.weight_stride;

  float sums[kRows] = {};
  for (int start = 0; start < depth; start += kChunk) {
    float values[kRuns][kRun];  // loaded first, so that they are in flight during the staging
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int col = start + (run * kWarp + lane) * kRun;
      load_run(weights + col, exists ? depth - col : 0, values[run]);
    }
    __syncthreads();
    for (int i = thread; i < kRows * kChunk; i += kLinearWarps * kWarp) {
      const int row = i / kChunk, col = start + i % kChunk;
      inputs[row][i % kChunk] =
          row < rows && col < depth ? p.x.load(row * p.x_row_stride + col * p.x_col_stride) : 0.f;
    }
    __syncthreads();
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
  if (!exists || lane >= rows) return;
  if (own.bias.data != nullptr) total += own.bias.load(feature * own.bias_stride);
  own.out.store(Index{lane} * p.out_features.capacity + feature, activate(total, p.activation));
}

inline void linear(const Linear& p, int projections, DType weight_dtype, Target target) {
  const int rows = p.rows.capacity;
  if (rows > kMaxRows) throw std::invalid_argument("the CUDA linear kernel takes up to 16 rows");
  const dim3 grid((p.out_features.capacity + kLinearWarps - 1) / kLinearWarps, projections);
  with_type(weight_dtype, [&](auto element) {
    using Weight = decltype(element);
    void (*kernel)(Linear) = linear_kernel<Weight, kMaxRows>;
    if (rows <= 4) kernel = linear_kernel<Weight, 4>;
    if (rows <= 1) kernel = linear_kernel<Weight, 1>;
    launch(kernel, grid, kLinearWarps * kWarp, p, target);
  });
}

}  // namespace ehat
