// A plan's gradients must have the bits of its kernels, called one by one, though its weights are
// moved and freed between the two passes. What was spoilt meanwhile must be refused.
#pragma once

#include "check_plan.h"

namespace ehat {

// The query, the key, the value, a linear with an activation, the output and the norm each have a
// weight and a bias.
inline Plan trained_plan() {
  constexpr int G = kGiven;
  return Plan({{Op::linear, {0, G, G}},
               {Op::linear, {0, G, G}},
               {Op::linear, {0, G, G}},
               {Op::attention, {1, 2, 3, G, G, G, G}, {}, 0, false, 1 << 30, 1 << 30},
               {Op::linear, {4, G, G}, Activation::gelu},
               {Op::linear, {5, G, G}},
               {Op::norm, {6, 0, G, G}, {}, 1e-5f}});
}

class TrainedCall {
 public:
  explicit TrainedCall(Trial& trial) : trial_(trial) {
    for (Index i = trial.between(1, 3); i > 0; --i)
      ends_.push_back(ends_.back() + trial.size(1, 90));
    rows_ = ends_.back(), x_ = floats(stored_, rows_, width_),
    grad_ = floats(stored_, rows_, width_);
    blocks_ = {{inner_, width_}, {inner_, width_}, {inner_, width_},
               {ffn_, inner_},   {width_, ffn_},   {1, width_}};
    for (const auto& [rows, cols] : blocks_) {
      const bool is_norm = parameters_.size() == 10;
      const Index spare = trial.between(0, 2);
      const Index height = is_norm ? 1 : rows + spare, length = cols + trial.between(0, 2);
      parameters_.push_back(unwritten(stored_, height, length).randomised(trial));
      parameters_.push_back(unwritten(stored_, 1, is_norm ? length : height).randomised(trial));
    }
  }

  Run run(const Plan& plan) {
    const std::vector<Tensor> own = given({parameters_.begin(), parameters_.end()}, true);
    const Launch launch{
        &plan, own, {inner_, inner_, inner_, heads_, heads_, ffn_, width_}, dropouts_};
    return Run(tensor(x_), {launch}, true,
               is_mixed_ ? std::optional(Element(dtype_)) : std::nullopt);
  }

  Matrix forward(const Run& own) {
    std::vector<float> workspace(own.workspace_bytes() / 4, NAN);
    kept_.assign(own.kept_bytes() / 4, NAN);
    const Matrix out = floats(stored_, rows_, width_);
    own(trial_.kernels, bytes(workspace), bytes(kept_), out.data, trial_.threads());
    return out;
  }

  void move_everything() {
    parameters_ = std::vector<Array>(parameters_), kept_ = std::vector<float>(kept_);
    ends_ = std::vector<Index>(ends_);
  }

  // Those of the parameters, and then the input's. Some are left out.
  std::vector<Matrix> backward(const Plan& plan, bool is_spoilt) {
    const Index fault = is_spoilt ? trial_.between(0, 4) : -1;
    std::vector<Matrix> grads;
    for (const Matrix own : parameters_) {
      const bool is_frozen = !is_spoilt && trial_.one_in(6);
      grads.push_back(is_frozen ? Matrix{} : held(unwritten(stored_, own.rows, own.cols)));
    }
    if (fault == 0) grads[2 * trial_.between(0, 5)].cols -= 1;
    if (fault == 1) parameters_[0] = unwritten(stored_, inner_ - 1, width_);
    if (fault == 2) ++ends_.back();
    const Tensor kept{
        bytes(kept_), Element::byte, {1, 1, 4 * Index(kept_.size()) - (fault == 3)}, {0, 0, 1}};
    const Matrix x_grad = trial_.one_in(4) ? Matrix{} : held(unwritten(stored_, rows_, width_));
    const Matrix grad = grad_.block(0, 0, rows_, width_ - (fault == 4));
    const Backward own(run(plan), kept, tensor(grad), tensor(x_grad), given(grads, false));
    std::vector<float> workspace(own.workspace_bytes() / 4, NAN);
    own(trial_.kernels, bytes(workspace), trial_.threads());
    return grads.push_back(x_grad), grads;
  }

  // As `backward` gives them, and then the result. A frozen bias changes how its weight's sums run.
  std::vector<Matrix> by_kernels(const std::vector<Matrix>& wanted) {
    const Kernels& run = trial_.kernels;
    const bool bf16 = dtype_ == DType::bf16;
    std::vector<Matrix> grads;
    for (const Matrix own : parameters_) {
      grads.push_back(floats(stored_, own.rows, own.cols));
      std::memset(grads.back().data, 0, own.rows * own.cols * size_of(stored_));
    }
    const auto block = [&](Matrix m, int n) {
      return m.block(0, 0, blocks_[n].first, blocks_[n].second);
    };
    const auto row = [&](Matrix m, int n) {
      return m.block(0, 0, 1, n == 5 ? width_ : blocks_[n].first);
    };
    const auto weight = [&](int n) { return block(parameters_[2 * n], n); };
    const auto linear = [&](int n, Matrix x, Matrix slope = {}) {
      const Matrix out = floats(dtype_, rows_, blocks_[n].first),
                   bias = row(parameters_[2 * n + 1], n);
      const Activation activation = slope ? Activation::gelu : Activation::none;
      run.matmul({{x}, {weight(n)}, out, bias, {}, {}, activation, slope, {}, bf16}, 1);
      return out;
    };
    const auto learn = [&](int n, Matrix grad, Matrix x) {
      const Matrix sums = wanted[2 * n + 1] ? row(grads[2 * n + 1], n) : Matrix{};
      run.matmul({{grad.transposed()},
                  {x.transposed()},
                  block(grads[2 * n], n),
                  {},
                  {},
                  {},
                  {},
                  {},
                  sums,
                  bf16},
                 1);
    };
    const auto back = [&](int n, Matrix grad, Matrix x, Matrix slope = {}) {
      const Matrix out = floats(dtype_, rows_, x.cols);
      run.matmul({{grad}, {weight(n).transposed()}, out, {}, slope, {}, {}, {}, {}, bf16}, 1);
      return learn(n, grad, x), out;
    };
    const auto wide = [&](Index cols) { return floats(dtype_, rows_, cols); };
    const auto like_x = [&] { return floats(stored_, rows_, width_); };

    std::vector<float> stats(2 * heads_ * rows_);
    const Matrix mixed = wide(inner_), slope = wide(ffn_), total = like_x(), out = like_x();
    const float scale = std::pow(inner_ / heads_, -0.5);
    const Attention attention{{linear(0, x_)},
                              {linear(1, x_)},
                              {linear(2, x_)},
                              {mixed},
                              stats.data(),
                              rows_,
                              Index(ends_.size()) - 1,
                              heads_,
                              ends_,
                              ends_,
                              nullptr,
                              0,
                              1 << 30,
                              1 << 30,
                              scale,
                              dropouts_[0],
                              {}};
    run.attention_forward(attention, 1);
    const Matrix inner = linear(3, mixed, slope);
    run.layer_norm_forward(
        {linear(4, inner), x_, weight(5), row(parameters_[11], 5), total, out, 1e-5f, dropouts_[1]},
        1);

    const Matrix change_grad = wide(width_), residual_grad = like_x(), x_grad = like_x();
    run.layer_norm_backward({grad_, total, weight(5), change_grad, residual_grad, row(grads[10], 5),
                             row(grads[11], 5), 1e-5f, dropouts_[1]},
                            1);
    const Matrix mixed_grad = back(3, back(4, change_grad, inner, slope), mixed);
    const std::vector<Matrix> qkv{wide(inner_), wide(inner_), wide(inner_)};
    run.attention_backward(attention, {{mixed_grad}, {qkv[0]}, {qkv[1]}, {qkv[2]}, {}}, 1);
    std::vector<Matrix> right;
    for (int n = 0; n < 3; ++n) learn(n, qkv[n], x_), right.push_back(weight(n).transposed());
    run.matmul({qkv, right, x_grad, {}, {}, residual_grad, {}, {}, {}, bf16}, 1);
    return grads.insert(grads.end(), {x_grad, out}), grads;
  }

 private:
  std::vector<Tensor> given(const std::vector<Matrix>& own, bool with_ends) {
    std::vector<Tensor> tensors;
    for (const Matrix& m : own) tensors.push_back(tensor(m));
    const Tensor ends = with_ends ? tensor(ends_) : Tensor{};
    tensors.insert(tensors.begin() + 6, {{}, ends, ends, {}});
    return tensors;
  }

  static Array unwritten(DType dtype, Index rows, Index cols) {
    return {dtype, rows, cols, cols, 1};
  }
  Matrix held(Array own) { return held_.emplace_back(std::move(own)); }
  Matrix floats(DType dtype, Index rows, Index cols) {
    return held(unwritten(dtype, rows, cols).randomised(trial_));
  }

  template <class T>
  static char* bytes(std::vector<T>& own) {
    return reinterpret_cast<char*>(own.data());
  }

  Trial& trial_;
  const DType dtype_ = trial_.dtype();
  const bool is_mixed_ = trial_.one_in(2);
  const DType stored_ = is_mixed_ ? DType::f32 : dtype_;
  const Index heads_ = trial_.between(1, 3), inner_ = heads_ * trial_.size(1, 40);
  const Index width_ = trial_.size(1, 200), ffn_ = trial_.size(1, 200);
  const std::vector<Dropout> dropouts_{trial_.dropout(), trial_.dropout()};
  Index rows_;
  std::vector<Index> ends_{0};
  std::vector<std::pair<Index, Index>> blocks_;
  std::deque<Array> held_;
  std::vector<Array> parameters_;
  std::vector<float> kept_;
  Matrix x_, grad_;
};

inline void check_plan_backward(Trial& trial) {
  const Plan plan = trained_plan();
  TrainedCall call(trial);
  const Matrix out = call.forward(call.run(plan));
  call.move_everything();
  std::vector<Matrix> got = call.backward(plan, false);
  got.push_back(out);
  const std::vector<Matrix> wanted = call.by_kernels(got);
  for (std::size_t i = 0; i < got.size(); ++i) {
    const Matrix own = got[i];
    if (own && std::memcmp(own.data, wanted[i].data, own.rows * own.cols * size_of(own.dtype)))
      throw std::runtime_error("output " + std::to_string(i) + " is not that of the kernels");
  }
  expect_refusal([&] { call.backward(plan, true); });
}

}  // namespace ehat
