// Launch plans: lists of kernel calls that hold no address and no size. Each run brings its own, so
// one plan serves every layer of a kind, for any subnet and any weights.
//
// Unlike the kernels, a run trusts no size and no index. It needs only that each tensor's shape and
// strides describe memory that lasts until it ends.
#pragma once

#include <numeric>
#include <optional>
#include <variant>

#include "api.h"

namespace ehat {

// The first three are those of DType.
enum class Element { f32, bf16, f16, i32, i64, boolean, byte, other };

using Shape = std::array<Index, 3>;

// [sequences][rows][cols], with ones for missing dimensions. Without data it was left out.
struct Tensor {
  char* data = nullptr;
  Element element = Element::other;
  Shape shape{}, strides{};

  explicit operator bool() const { return data != nullptr; }
};

// Beside each are its operands, and after a semicolon the sizes that it takes from its launch.
enum class Op {
  linear,     // x, weight, bias; outputs
  norm,       // x, residual, weight, bias
  head_norm,  // x, weight
  attention,  // q, k, v, key mask, offsets, key offsets, relative bias; heads, key heads
  rotary,     // x, cos_sin
  gate,       // gate, up
  add,        // a, b
  take,       // x, the numbers of some rows; their width
  put,        // cache, slots, x. Its result is the cache up to the last slot, for attention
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
  std::vector<char> is_kept;             // whether a backward pass reads each value
};

struct Launch {
  const Plan* plan;
  std::vector<Tensor> given;
  std::vector<Index> sizes;
  std::vector<Dropout> dropouts = {};  // one for each norm and attention, or none
};

using Operands = std::array<Tensor, 7>;

// A step as it was run.
struct Done {
  const Step* step;
  Operands in;
  std::size_t first_given;  // the place of its own among the launch's tensors
  Tensor result = {};
  std::variant<std::monostate, Matmul, LayerNorm, Attention> call = {};
};
using Tape = std::vector<Done>;

inline Index total(const std::vector<Index>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Index{0});
}

// Launches in a chain, where each one's result is the input of the next.
class Run {
 public:
  // Throws std::invalid_argument unless every step fits its operands. Nothing is written. Under
  // `autocast`, linears give that element, and operands may differ in theirs.
  Run(Tensor x, std::vector<Launch> launches, bool for_backward = false,
      std::optional<Element> autocast = std::nullopt);

  Shape result_shape() const { return result_shape_; }
  Index workspace_bytes() const { return total(buffer_bytes_); }
  Index kept_bytes() const { return kept_bytes_; }

  // `result` is dense, with the input's element. The other two are aligned for floats.
  void operator()(const Kernels& kernels, char* workspace, char* kept, char* result,
                  int threads) const;

 private:
  friend class Backward;
  class Walk;

  Tape tape(char* kept) const;

  Tensor x_;
  std::vector<Launch> launches_;
  bool for_backward_;
  std::optional<Element> autocast_;
  Shape result_shape_;
  std::vector<Index> buffer_bytes_;
  Index kept_bytes_;
};

// The gradients of one launch that is made of linears, attention and norms, and ends with a norm.
// Its tensors may have moved since it ran, so `run` describes them anew.
class Backward {
 public:
  // Throws as a run does. `given_grads` has a place for each of the launch's tensors. Gradients
  // that are left out are not computed.
  Backward(const Run& run, Tensor kept, Tensor result_grad, Tensor x_grad,
           std::vector<Tensor> given_grads);

  Index workspace_bytes() const { return total(buffer_bytes_); }

  void operator()(const Kernels& kernels, char* workspace, int threads) const;

 private:
  Tensor x_, result_grad_, x_grad_;
  std::vector<Tensor> given_grads_;
  Tape tape_;
  std::vector<Index> buffer_bytes_;
};

}  // namespace ehat
