// What the Python module and the per-instruction-set kernels agree on.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace ehat {

using Index = std::int64_t;

enum class DType { f32, bf16, f16 };
enum class Activation { none, gelu, gelu_tanh, relu, silu };

constexpr Index size_of(DType dtype) { return dtype == DType::f32 ? 4 : 2; }
constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }

// A strided view of somebody else's memory. Strides count elements. Without data it stands for an
// argument that was left out. Views that are written to have a column stride of 1.
struct Matrix {
  char* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0, cols = 0, row_stride = 0, col_stride = 1;

  explicit operator bool() const { return data != nullptr; }
  char* at(Index row, Index col) const {
    return data + (row * row_stride + col * col_stride) * size_of(dtype);
  }
  Matrix block(Index row, Index col, Index block_rows, Index block_cols) const {
    return {at(row, col), dtype, block_rows, block_cols, row_stride, col_stride};
  }
  Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }
};

struct Dropout {
  float rate = 0;
  std::uint64_t seed = 0;
};

// out = activation(sum of left[i] * right[i]^T + bias) * multiplier + addend
struct Matmul {
  std::vector<Matrix> left, right;
  Matrix out, bias, multiplier, addend;
  Activation activation;
  Matrix slope;      // receives the activation's derivative
  Matrix left_sums;  // one row; receives the sum of each row of left
  bool bf16_inputs;  // the operands may be rounded to bf16
};

// One matrix per sequence. Packed batches have a batch stride of 0 and are cut by offsets.
struct Batch {
  Matrix matrix;
  Index batch_stride = 0;
};

// Added to attention's scores, or their gradient. Without data there is none.
struct Bias {
  float* data = nullptr;
  std::array<Index, 4> strides{};  // between sequences, heads, queries and keys
  Index reach = -1;                // from 0 on, a head has one row, for the distances up to this

  // The query stands `shift` positions further on among the keys.
  float& at(Index sequence, Index head, Index query, Index key, Index shift) const {
    float* const of_head = data + sequence * strides[0] + head * strides[1];
    if (reach < 0) return of_head[query * strides[2] + key * strides[3]];
    return of_head[(std::clamp(key - query - shift, -reach, reach) + reach) * strides[3]];
  }
};

struct Attention {
  Batch q, k, v, out;
  float* stats;  // [heads][2][stats_stride]: each query's largest score and 1 / softmax sum
  Index stats_stride;
  Index sequences, heads;
  std::vector<Index> query_offsets, key_offsets;  // empty in a padded batch
  const std::uint8_t* key_mask;                   // one byte per key, or null
  Index key_mask_stride;                          // between sequences
  Index reach_back, reach_ahead;                  // how far from its own position a query sees
  float scale;
  Dropout dropout;
  Bias bias;
  Index group = 1;  // adjacent query heads that share their keys and values
};

struct AttentionGrads {
  Batch out, q, k, v;
  Bias bias;  // is added to; no two heads share a part of it
};

// out = norm(total) * boost * weight + bias, where total = dropout(x) + residual
struct LayerNorm {
  Matrix x, residual, weight, bias, total, out;
  float eps;
  Dropout dropout;
  bool is_rms = false;  // the mean stays
  float boost = 1;
};

struct LayerNormGrads {
  Matrix grad, total, weight, x_grad, residual_grad, weight_grad, bias_grad;
  float eps;
  Dropout dropout;
  bool is_rms = false;
  float boost = 1;
};

// Rotates channels i and i + size / 2 of each head. A row of `cos_sin` has cosines, then sines.
struct Rotary {
  Matrix x, cos_sin, out;
  bool backwards;
};

// product = activation(gate) * up. With the product's `grad`, also the gradients of both.
struct Gate {
  Matrix gate, up, product, grad, gate_grad, up_grad;
  Activation activation;
};

struct CrossEntropy {
  Matrix logits;
  std::vector<Index> labels;  // negative for a row that is left out
  float* losses;
  float smoothing;
  bool with_grad;
};

// The KL divergence from the teacher's softened logits, which may be replaced by the gradient.
struct Divergence {
  Matrix logits, teacher_logits;
  std::vector<Index> labels;  // negative for a row that is left out
  float* losses;
  float temperature;
  bool with_grad;
};

struct AdamWSlot {
  Matrix param, grad, exp_avg, exp_avg_sq;  // one row each
  double step;
};

struct AdamW {
  std::vector<AdamWSlot> slots;
  double lr, beta1, beta2, eps, weight_decay, grad_scale;
  bool active_only;
};

// The kernels as compiled for one instruction set. The last argument is the thread count.
struct Kernels {
  void (*matmul)(const Matmul&, int);
  void (*attention_forward)(const Attention&, int);
  void (*attention_backward)(const Attention&, const AttentionGrads&, int);
  void (*layer_norm_forward)(const LayerNorm&, int);
  void (*layer_norm_backward)(const LayerNormGrads&, int);
  void (*embedding_forward)(const std::vector<Index>&, const Matrix&, const Matrix&, int);
  void (*embedding_backward)(const std::vector<Index>&, const Matrix&, const Matrix&, Index, int);
  void (*dropout)(const Matrix&, const Matrix&, const Dropout&, int);
  void (*cross_entropy)(const CrossEntropy&, int);
  void (*divergence)(const Divergence&, int);
  void (*rotary)(const Rotary&, int);
  void (*gate)(const Gate&, int);
  void (*add)(const Matrix&, const Matrix&, const Matrix&, int);
  void (*adamw)(const AdamW&, int);
  double (*peak_flops)(bool, int);
};

extern const Kernels kBaselineKernels;
#if defined(__x86_64__)
extern const Kernels kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels;
#endif

// Those that this processor can run, by name, best first.
std::vector<std::pair<const char*, const Kernels*>> instruction_sets();

}  // namespace ehat
