// One plan is run again and again, each time with other sizes and threads, and with new weights
// after the last ones were freed. It must give the bits of its kernels, called one by one, or
// refuse an operand that was spoilt.
#pragma once

#include <deque>

#include "../../csrc/cpu/plan.h"
#include "arrays.h"

namespace ehat {

inline Tensor tensor(Matrix m) {
  return {m.data, Element(m.dtype), {1, m.rows, m.cols}, {0, m.row_stride, m.col_stride}};
}

inline Tensor tensor(std::vector<Index>& own) {
  return {reinterpret_cast<char*>(own.data()), Element::i64, {1, 1, Index(own.size())}, {0, 0, 1}};
}

template <class Work>
void expect_refusal(Work work) {
  try {
    work();
  } catch (const std::invalid_argument&) {
    return;
  }
  throw std::runtime_error("a spoilt operand was taken");
}

inline Plan layer_plan(bool is_cached) {
  std::vector<Step> steps;
  const auto step = [&](Op op, std::vector<int> operands, Activation activation = {}) {
    steps.push_back({op, operands, activation, 1e-5f, true, 1 << 30, 0});
    return static_cast<int>(steps.size());
  };
  constexpr int G = kGiven;
  const int seen = step(Op::norm, {0, G, G, G});
  int q = step(Op::linear, {is_cached ? seen : step(Op::take, {seen, G}), G, G});
  q = step(Op::rotary, {step(Op::head_norm, {q, G}), G});
  int k = step(Op::linear, {seen, G, G}, Activation::gelu);
  if (is_cached) k = step(Op::put, {G, G, k});
  const int out = step(Op::linear, {step(Op::attention, {q, k, k, G, G, G, G}), G, G});
  step(Op::gate, {step(Op::add, {0, out}), out}, Activation::silu);
  return Plan(steps);
}

class LayerCall {
 public:
  LayerCall(Trial& trial, bool is_cached) : trial_(trial), is_cached_(is_cached) {
    key_heads_ = trial.between(1, 2), heads_ = key_heads_ * trial.between(1, 2);
    inner_ = heads_ * (size_ = 2 * trial.size(1, 20)), key_width_ = key_heads_ * size_;
    sequences_ = trial.between(1, 3), tokens_ = trial.size(1, 70), rows_ = sequences_ * tokens_;
    width_ = trial.size(1, 300), keys_ = is_cached ? tokens_ + trial.size(0, 100) : rows_;
    x_ = floats(rows_, width_), gain_ = weight(1, width_), head_gain_ = floats(1, size_);
    query_ = weight(inner_, width_), bias_ = weight(1, inner_), key_ = weight(key_width_, width_);
    out_ = weight(width_, inner_), turns_ = floats(rows_, size_, true);
    distances_ = floats(heads_, 2 * trial.between(0, 4) + 1, true);
    cache_ = floats(sequences_ * keys_, key_width_);
    for (Index i = 0; i < (is_cached ? sequences_ : 1) * keys_; ++i)
      mask_.push_back(!trial.one_in(4));
    for (Index i = 0; i < (is_cached ? tokens_ : rows_); ++i)
      numbers_.push_back(is_cached ? keys_ - tokens_ + i : trial.between(0, rows_ - 1));
    for (Index i = 0; i <= sequences_; ++i) ends_.push_back(i * tokens_);
  }

  Tensor input() const { return is_cached_ ? in_sequences(x_) : tensor(x_); }

  Launch launch(const Plan& plan) {
    const Tensor none, numbers = tensor(numbers_), ends = is_cached_ ? none : tensor(ends_);
    const Tensor mask{reinterpret_cast<char*>(mask_.data()),
                      Element::boolean,
                      {1, is_cached_ ? sequences_ : 1, keys_},
                      {0, keys_, 1}};
    std::vector<Tensor> given{none, tensor(gain_), none};
    const auto give = [&](std::vector<Tensor> more) {
      for (const Tensor& own : more) given.push_back(own);
    };
    if (!is_cached_) give({numbers});
    give({tensor(query_), tensor(bias_), tensor(head_gain_), tensor(turns_), tensor(key_), none});
    if (is_cached_) give({in_sequences(cache_), numbers});
    give({mask, ends, ends, tensor(distances_), tensor(out_), none});
    std::vector<Index> sizes{inner_, key_width_, heads_, key_heads_, width_};
    if (!is_cached_) sizes.insert(sizes.begin(), width_);
    return {&plan, given, sizes};
  }

  // So that the run would otherwise reach outside some memory.
  void spoil(Launch& own) {
    const Index fault = trial_.between(0, 5);
    if (fault == 0) numbers_.back() = trial_.one_in(2) ? -1 : keys_;
    if (fault == 1 && !is_cached_) ++ends_.back();
    if (fault == 1 && is_cached_) own.given[own.given.size() - 6].shape[2] -= 1;
    if (fault == 2) own.sizes[trial_.between(0, own.sizes.size() - 1)] += 1000;
    if (fault == 3) own.given[own.given.size() - 2].shape[2] = inner_ - 1;
    if (fault == 4) own.given[own.given.size() - 2] = {};
    if (fault == 5) own.given.pop_back();
  }

  Matrix by_kernels(int launches) {
    const Kernels& run = trial_.kernels;
    const auto linear = [&](Matrix x, Matrix w, Matrix bias, Index cols, Activation activation) {
      const Matrix out = floats(rows_, cols), block = w.block(0, 0, cols, x.cols);
      if (bias) bias.cols = cols;
      run.matmul({{x}, {block}, out, bias, {}, {}, activation, {}, {}, dtype_ == DType::bf16}, 1);
      return out;
    };
    const auto norm = [&](Matrix x, Matrix gain) {
      const Matrix out = floats(x.rows, x.cols), used = gain.block(0, 0, 1, x.cols);
      const float boost = std::sqrt(1. * gain.cols / x.cols);
      run.layer_norm_forward({x, {}, used, {}, {}, out, 1e-5f, {}, true, boost}, 1);
      return out;
    };
    Matrix x = x_;
    for (int i = 0; i < launches; ++i) {
      const Matrix seen = norm(x, gain_), read = is_cached_ ? seen : floats(rows_, width_);
      if (!is_cached_) run.embedding_forward(numbers_, seen, read, 1);
      Matrix heads = linear(read, query_, bias_, inner_, {});
      heads = norm({heads.data, dtype_, rows_ * heads_, size_, size_}, head_gain_);
      const Matrix q = floats(rows_, inner_), mixed = floats(rows_, inner_);
      run.rotary({{heads.data, dtype_, rows_, inner_, inner_}, turns_, q, false}, 1);
      attend(q, linear(seen, key_, {}, key_width_, Activation::gelu), mixed);
      const Matrix out = linear(mixed, out_, {}, width_, {}), sum = floats(rows_, width_);
      run.add(x, out, sum, 1);
      run.gate({sum, out, x = floats(rows_, width_), {}, {}, {}, Activation::silu}, 1);
    }
    return x;
  }

 private:
  void attend(Matrix q, Matrix k, Matrix mixed) {
    const auto cut = [&](Matrix m) {
      const Index rows = is_cached_ ? m.rows / sequences_ : m.rows;
      return Batch{m.block(0, 0, rows, m.cols), is_cached_ ? rows * m.cols : 0};
    };
    for (Index row = 0; is_cached_ && row < rows_; ++row) {
      std::memcpy(cache_.at(row / tokens_ * keys_ + numbers_[row % tokens_], 0), k.at(row, 0),
                  key_width_ * size_of(dtype_));
    }
    std::vector<float> stats(2 * heads_ * rows_);
    const Batch keys = cut(is_cached_ ? cache_ : k);
    const auto ends = is_cached_ ? std::vector<Index>{} : ends_;
    const Bias bias{
        reinterpret_cast<float*>(distances_.data), {0, distances_.cols, 0, 1}, distances_.cols / 2};
    const float scale = std::pow(size_, -0.5);
    trial_.kernels.attention_forward({cut(q),
                                      keys,
                                      keys,
                                      cut(mixed),
                                      stats.data(),
                                      rows_,
                                      sequences_,
                                      heads_,
                                      ends,
                                      ends,
                                      mask_.data(),
                                      is_cached_ ? keys_ : 0,
                                      1 << 30,
                                      0,
                                      scale,
                                      {},
                                      bias,
                                      heads_ / key_heads_},
                                     1);
  }

  Matrix floats(Index rows, Index cols, bool is_fp32 = false) {
    const Array dense(is_fp32 ? DType::f32 : dtype_, rows, cols, cols, 1);
    return kept_.emplace_back(dense.randomised(trial_));
  }

  // A super weight, which may be stored transposed.
  Matrix weight(Index rows, Index cols) {
    rows += rows > 1 ? trial_.between(0, 2) : 0, cols += trial_.between(0, 2);
    return rows > 1 && trial_.one_in(3) ? floats(cols, rows).transposed() : floats(rows, cols);
  }

  Tensor in_sequences(Matrix m) const {
    const Index rows = m.rows / sequences_;
    return {m.data, Element(m.dtype), {sequences_, rows, m.cols}, {rows * m.cols, m.cols, 1}};
  }

  Trial& trial_;
  const bool is_cached_;
  const DType dtype_ = trial_.dtype();
  Index key_heads_, heads_, size_, inner_, key_width_, sequences_, tokens_, rows_, width_, keys_;
  std::deque<Array> kept_;
  Matrix x_, gain_, head_gain_, query_, bias_, key_, out_, turns_, distances_, cache_;
  std::vector<std::uint8_t> mask_;
  std::vector<Index> numbers_, ends_;
};

inline void check_plan(Trial& trial) {
  const bool is_cached = trial.one_in(2);
  const Plan plan = layer_plan(is_cached);
  for (int round = 0; round < 2; ++round) {
    LayerCall call(trial, is_cached);
    std::vector<Launch> launches(trial.between(1, 2), call.launch(plan));
    const Run run(call.input(), launches);
    const auto [sequences, rows, cols] = run.result_shape();
    std::vector<float> workspace(run.workspace_bytes() / 4, NAN);
    std::vector<char> result(sequences * rows * cols * size_of(DType(call.input().element)));
    run(trial.kernels, reinterpret_cast<char*>(workspace.data()), nullptr, result.data(),
        trial.threads());
    if (std::memcmp(result.data(), call.by_kernels(launches.size()).data, result.size()))
      throw std::runtime_error("the result is not that of the kernels");

    call.spoil(launches.back());
    expect_refusal([&] { Run(call.input(), launches); });
  }
}

}  // namespace ehat
