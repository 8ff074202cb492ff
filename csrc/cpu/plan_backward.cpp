// A run's gradients, by the kernel calls that the ops' own backward passes make.
#include "operands.h"
#include "runtime.h"

namespace ehat {
namespace {

// Where the gradient of `of` is to be written.
Matrix target(const Tensor& grad, const Tensor& of) {
  if (!grad) return {};
  const Matrix rows = all_rows(grad);
  require(of && grad.shape == of.shape && rows.col_stride == 1, "a gradient has another shape");
  return rows;
}

// Goes through a tape from its end. Without kernels it only checks, and measures its buffers.
class Reverse {
 public:
  Reverse(const Tape& tape, const std::vector<Tensor>& targets, Launcher launch, Workspace space)
      : workspace(std::move(space)),
        tape_(tape),
        targets_(targets),
        launch_(launch),
        gradients_(tape.size() + 1) {}

  void through(const Tensor& x, const Tensor& result_grad, const Tensor& x_grad) {
    gradients_.back().sum = {result_grad};
    for (std::size_t number = tape_.size(); number > 0; --number) {
      const Done& done = tape_[number - 1];
      const Value grad = settled(number);
      if (const auto* call = std::get_if<Matmul>(&done.call)) {
        linear(done, *call, grad);
        continue;
      }
      if (const auto* call = std::get_if<LayerNorm>(&done.call)) {
        norm(done, *call, grad.tensor);
      } else {
        require(std::holds_alternative<Attention>(done.call), "a step has no gradient");
        attention(done, std::get<Attention>(done.call), grad.tensor);
      }
      workspace.release(grad);
    }
    if (x_grad) multiply(gradients_[0], target(x_grad, x), {});
  }

  Workspace workspace;

 private:
  // The linears that read a value share one product, which is put off until all have been met.
  struct Gradient {
    Value sum;
    std::vector<Value> left;
    std::vector<Matrix> right;
    bool bf16_inputs = false;
  };

  Value settled(std::size_t number) {
    const Gradient& pending = gradients_[number];
    const Done& done = tape_[number - 1];
    const auto* call = std::get_if<Matmul>(&done.call);
    const Matrix slope = call ? call->slope : Matrix{};
    require(!slope || !pending.sum.tensor, "only linears may read an activation");
    if (pending.left.empty() && pending.sum.tensor) return pending.sum;
    const Value out = workspace.fresh(done.result.element, done.result.shape);
    multiply(pending, all_rows(out.tensor), slope);
    return out;
  }

  void multiply(const Gradient& pending, Matrix out, Matrix slope) {
    require(!pending.left.empty(), "no linear reads a value");
    Matmul p{};
    for (const Value& term : pending.left) {
      p.left.push_back(all_rows(term.tensor));
      require(p.left.back().cols == p.left[0].cols, "linears of one input differ in width");
      workspace.release(term);
    }
    p.right = pending.right, p.out = out, p.multiplier = slope, p.bf16_inputs = pending.bf16_inputs;
    if (pending.sum.tensor) p.addend = all_rows(pending.sum.tensor);
    launch_(&Kernels::matmul, p);
    workspace.release(pending.sum);
  }

  void linear(const Done& done, const Matmul& call, const Value& grad) {
    const Matrix x = call.left[0], weight = call.right[0];
    Matmul p{};
    p.out = parameter_grad(done, 1, weight), p.left_sums = parameter_grad(done, 2, call.bias);
    if (p.out || p.left_sums) {
      if (!p.out) p.out = {&nowhere, DType::f32, weight.rows, 0};
      p.left = {all_rows(grad.tensor).transposed()};
      p.right = {x.transposed().block(0, 0, p.out.cols, x.rows)};
      p.bf16_inputs = call.bf16_inputs;
      launch_(&Kernels::matmul, p);
    }
    Gradient& pending = gradient_of(done, 0);
    pending.left.insert(pending.left.begin(), grad);
    pending.right.insert(pending.right.begin(), weight.transposed());
    pending.bf16_inputs = call.bf16_inputs;
  }

  void norm(const Done& done, const LayerNorm& call, const Tensor& grad) {
    const Matrix x_grad = first_grad(done, 0);
    const Matrix residual_grad = call.residual ? first_grad(done, 1) : Matrix{};
    launch_(&Kernels::layer_norm_backward,
            LayerNormGrads{all_rows(grad), call.total, call.weight, x_grad, residual_grad,
                           parameter_grad(done, 2, call.weight), parameter_grad(done, 3, call.bias),
                           call.eps, call.dropout, call.is_rms, call.boost});
  }

  void attention(const Done& done, const Attention& call, const Tensor& grad) {
    const Shape keys{done.in[1].shape[0], call.k.matrix.rows, call.k.matrix.cols};
    require(!call.bias.data && done.in[1].shape == keys && done.in[2].shape == keys,
            "this attention has no gradient");
    AttentionGrads grads{call.out, call.q, call.k, call.v, {}};
    grads.out.matrix.data = grad.data;
    int operand = 0;
    for (Batch* batch : {&grads.q, &grads.k, &grads.v}) {
      require(done.step->operands[operand] > 0, "attention reads the input itself");
      batch->matrix.data = first_grad(done, operand++).data;
    }
    launch_(&Kernels::attention_backward, call, grads);
  }

  Gradient& gradient_of(const Done& done, int operand) {
    require(done.step->operands[operand] != kGiven, "only parameters may be given");
    return gradients_[done.step->operands[operand]];
  }

  Matrix first_grad(const Done& done, int operand) {
    Value& sum = gradient_of(done, operand).sum;
    require(!sum.tensor, "two steps other than linears read a value");
    sum = workspace.fresh(done.in[operand].element, done.in[operand].shape);
    return all_rows(sum.tensor);
  }

  // The block that was `used`, if its gradient is wanted. The rest is zeroed.
  Matrix parameter_grad(const Done& done, int operand, const Matrix& used) {
    const auto& numbers = done.step->operands;
    require(numbers[operand] == kGiven, "a parameter must be given");
    const auto before = std::count(numbers.begin(), numbers.begin() + operand, kGiven);
    const Matrix whole = target(targets_[done.first_given + before], done.in[operand]);
    if (!whole) return {};
    if (launch_.kernels) zero_outside(whole, used.rows, used.cols, launch_.threads);
    return leading(whole, used.rows, used.cols);
  }

  const Tape& tape_;
  const std::vector<Tensor>& targets_;
  const Launcher launch_;
  std::vector<Gradient> gradients_;
};

}  // namespace

Backward::Backward(const Run& run, Tensor kept, Tensor result_grad, Tensor x_grad,
                   std::vector<Tensor> given_grads)
    : x_(run.x_), result_grad_(result_grad), x_grad_(x_grad), given_grads_(std::move(given_grads)) {
  require(run.for_backward_ && run.launches_.size() == 1, "the run has kept nothing");
  require(kept.element == Element::byte && kept.shape == Shape{1, 1, run.kept_bytes()} &&
              kept.strides[2] == 1 && reinterpret_cast<std::uintptr_t>(kept.data) % 4 == 0,
          "this is not what the run has kept");
  require(given_grads_.size() == run.launches_[0].given.size(), "a gradient is missing");
  require(result_grad.shape == run.result_shape(), "the result's gradient has another shape");
  tape_ = run.tape(kept.data);
  require(std::holds_alternative<LayerNorm>(tape_.back().call), "the last step is no norm");
  Reverse reverse(tape_, given_grads_, {}, {});
  reverse.through(x_, result_grad_, x_grad_);
  buffer_bytes_ = reverse.workspace.buffer_bytes;
}

void Backward::operator()(const Kernels& kernels, char* workspace, int threads) const {
  in_one_region(threads, [&] {
    Reverse(tape_, given_grads_, {&kernels, threads}, {buffer_bytes_, workspace})
        .through(x_, result_grad_, x_grad_);
  });
}

}  // namespace ehat
