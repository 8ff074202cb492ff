// Launch plans: lists of kernel calls that hold no address and no size. Each run brings its own, so
// one plan serves every layer of a kind, for any subnet and any weights.
//
// Unlike the kernels, a run trusts no size and no index. It needs only that each tensor's shape and
// strides describe memory that lasts until it ends.
#pragma once

#include <optional>

#include "api.h"

namespace ehat {

// The first three are those of DType.
enum class Element { f32, bf16, f16, i32, i64, boolean, other };

// [sequences][rows][cols], with ones for missing dimensions. Without data it was left out.
struct Tensor {
  char* data = nullptr;
  Element element = Element::other;
  std::array<Index, 3> shape{}, strides{};

  explicit operator bool() const { return data != nullptr; }
};

// Beside each are its operands, and after a semicolon the sizes that it takes from its launch.
enum class Op {
  linear,     // x, weight, bias; outputs
  norm,       // x, residual, weight, bias
  head_norm,  // x, weight
  attention,  // q, k, v, key mask, offsets, key offsets, relative bias; heads, key heads, keys
  rotary,     // x, turns
  gate,       // gate, up
  add,        // a, b
  take,       // x, the numbers of some rows
  put,        // cache, slots, x. Its result is the cache
};

constexpr int kGiven = -1;  // as an operand, the launch's next tensor

struct Step {
  Op op;
  std::vector<int> operands;  // 0 is the plan's input, and n the result of its nth step
  Activation activation = Activation::none;
  float eps = 0;
  bool is_rms = false;
  Index reach_back = 0, reach_ahead = 0;
  std::optional<float> scale = std::nullopt;
};

// Its result is that of the last step.
struct Plan {
  explicit Plan(std::vector<Step> steps);

  std::vector<Step> steps;
  std::vector<std::size_t> last_reader;  // the step after which each value is dead
};

struct Launch {
  const Plan* plan;
  std::vector<Tensor> given;
  std::vector<Index> sizes;
};

// Launches in a chain, where each one's result is the input of the next.
class Run {
 public:
  // Throws std::invalid_argument unless every step fits its operands. Nothing is written.
  Run(Tensor x, std::vector<Launch> launches);

  std::array<Index, 3> result_shape() const { return result_shape_; }
  Index workspace_bytes() const { return buffer_starts_.back(); }

  // `result` is dense, with the input's element. The workspace is aligned for floats.
  void operator()(const Kernels& kernels, char* workspace, char* result, int threads) const;

 private:
  Tensor x_;
  std::vector<Launch> launches_;
  std::array<Index, 3> result_shape_;
  std::vector<Index> buffer_starts_{0};
};

}  // namespace ehat
