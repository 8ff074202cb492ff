#include "plan.h"

#include <cmath>
#include <cstring>

#include "operands.h"
#include "runtime.h"

namespace ehat {
namespace {

// A copy, so that what was checked is what is used.
std::vector<Index> indices(const Tensor& x, Index limit) {
  require(x && x.shape[0] == 1 && x.shape[1] == 1 && x.shape[2] > 0, "indices are no vector");
  require(x.element == Element::i32 || x.element == Element::i64, "indices are no integers");
  std::vector<Index> values(x.shape[2]);
  for (Index i = 0, at = 0; i < x.shape[2]; ++i, at += x.strides[2]) {
    values[i] = x.element == Element::i32 ? reinterpret_cast<const std::int32_t*>(x.data)[at]
                                          : reinterpret_cast<const Index*>(x.data)[at];
    require(0 <= values[i] && values[i] < limit, "an index is out of range");
  }
  return values;
}

std::vector<Index> offsets(const Tensor& x, Index rows) {
  std::vector<Index> ends = indices(x, rows + 1);
  require(ends.front() == 0 && ends.back() == rows && std::is_sorted(ends.begin(), ends.end()),
          "offsets do not cut up the rows");
  return ends;
}

}  // namespace

// Goes through a run's steps. Without kernels it only checks them, and measures their buffers.
class Run::Walk {
 public:
  Walk(const Run& run, Launcher launch, Workspace space, char* kept, char* result)
      : workspace(std::move(space)), run_(run), launch_(launch), kept_(kept), result_(result) {}

  Tensor through() {
    Value value{run_.x_};
    for (const Launch& launch : run_.launches_) value = through(value, launch);
    require(!run_.launches_.empty() && value.tensor.element == run_.x_.element,
            "the result is not a new x");
    return value.tensor;
  }

  Workspace workspace;
  Index kept_bytes = 0;
  Tape tape;  // of the last launch

 private:
  Value through(const Value& input, const Launch& launch) {
    const Plan& plan = *launch.plan;
    std::vector<Value> values{input};
    std::size_t given = 0;
    current_ = &launch, sizes_used_ = dropouts_used_ = 0;
    tape.clear();
    for (const Step& step : plan.steps) {
      Done& done = tape.emplace_back(Done{&step, {}, given});
      for (std::size_t i = 0; i < step.operands.size(); ++i) {
        const int number = step.operands[i];
        require(number != kGiven || given < launch.given.size(), "a tensor is missing");
        done.in[i] = number == kGiven ? launch.given[given++] : values[number].tensor;
      }
      const Value result = call(step, done.in);
      done.result = result.tensor;
      for (const int number : step.operands) {
        if (number != kGiven && plan.last_reader[number] == values.size())
          workspace.release(values[number]);
      }
      values.push_back(result);
    }
    return values.back();
  }

  Value call(const Step& step, const Operands& in) {
    switch (step.op) {
      case Op::linear:
        return linear(step, in[0], in[1], in[2]);
      case Op::norm:
        return norm(step, in[0], in[1], in[2], in[3], next_dropout());
      case Op::head_norm:
        return head_norm(step, in[0], in[1]);
      case Op::attention:
        return attention(step, in);
      case Op::rotary:
        return rotary(in[0], in[1]);
      case Op::take:
        return take(in[0], in[1]);
      case Op::put:
        return put(in[0], in[1], in[2]);
      default:
        return pairwise(step, in[0], in[1]);
    }
  }

  Value linear(const Step& step, const Tensor& x, const Tensor& weight, const Tensor& bias) {
    const Index outputs = next_size();
    Matmul p{};
    p.left = {all_rows(x)}, p.right = {parameter(weight, outputs, x.shape[2], x.element)};
    require(bool(p.right[0]), "a weight is missing");
    const Element element = run_.autocast_.value_or(x.element);
    const Value out = output(element, {x.shape[0], x.shape[1], outputs});
    p.out = all_rows(out.tensor), p.bias = parameter(bias, 1, outputs, x.element);
    p.activation = step.activation, p.bf16_inputs = element == Element::bf16;
    if (run_.for_backward_ && step.activation != Activation::none)
      p.slope = all_rows(kept(element, out.tensor.shape).tensor);
    record(&Kernels::matmul, std::move(p));
    return out;
  }

  // An RMSNorm is scaled as if the channels that its weight has to spare were zero.
  Value norm(const Step& step, const Tensor& x, const Tensor& residual, const Tensor& weight,
             const Tensor& bias, Dropout dropout) {
    const Matrix rows = all_rows(x);
    const Element of_weight = weight.element == Element::f32 ? Element::f32 : x.element;
    const Element element = residual && residual.element != x.element ? Element::f32 : x.element;
    const double share = step.is_rms && weight ? 1. * weight.shape[2] / rows.cols : 1;
    const Value out = output(element, x.shape);
    record(&Kernels::layer_norm_forward,
           LayerNorm{rows, beside(x, residual), parameter(weight, 1, rows.cols, of_weight),
                     parameter(bias, 1, rows.cols, of_weight),
                     run_.for_backward_ ? all_rows(kept(element, x.shape).tensor) : Matrix{},
                     all_rows(out.tensor), step.eps, dropout, step.is_rms,
                     static_cast<float>(std::pow(share, 0.5))});
    return out;
  }

  Value head_norm(const Step& step, const Tensor& x, const Tensor& weight) {
    const Matrix rows = all_rows(x);
    const Index size = all_rows(weight).cols;
    require(rows.cols % size == 0 && rows.col_stride == 1, "heads do not fill the width");
    const Tensor heads{
        x.data, x.element, {rows.rows, rows.cols / size, size}, {rows.row_stride, size, 1}};
    const Value out = norm(step, heads, {}, weight, {}, {});
    return {dense(out.tensor.data, x.element, x.shape), out.buffer};
  }

  Value attention(const Step& step, const Operands& in) {
    const auto& [q, k, v, mask, query_ends, key_ends, bias] = in;
    const Index heads = next_size(), key_heads = next_size(), keys = k.shape[1];
    const Matrix rows = all_rows(q);
    require(heads > 0 && key_heads > 0 && rows.cols % heads == 0 && heads % key_heads == 0,
            "heads do not divide the width");
    require(k.element == q.element && v.element == q.element && v.shape[0] == k.shape[0],
            "keys and values differ");
    Attention p{};
    p.heads = heads, p.group = heads / key_heads, p.sequences = k.shape[0];
    p.k = {leading(one_sequence(k), keys, rows.cols / p.group), k.strides[0]};
    p.v = {leading(one_sequence(v), keys, rows.cols / p.group), v.strides[0]};
    require(q.shape[0] % p.sequences == 0, "sequences do not share their keys evenly");
    const Index queries = rows.rows / p.sequences;  // with those of all beams that share the keys
    const Value out = output(q.element, q.shape), stats = kept(Element::f32, {heads, 2, rows.rows});
    p.q = {leading(rows, queries, rows.cols), queries * rows.row_stride};
    p.out = {leading(all_rows(out.tensor), queries, rows.cols), queries * rows.cols};
    p.stats = reinterpret_cast<float*>(stats.tensor.data), p.stats_stride = rows.rows;
    if (mask) {
      require(mask.element == Element::boolean && mask.strides[2] == 1 && mask.shape[0] == 1 &&
                  mask.shape[1] == p.sequences && mask.shape[2] >= keys,
              "the mask does not fit the keys");
      p.key_mask = reinterpret_cast<const std::uint8_t*>(mask.data);
      p.key_mask_stride = query_ends ? 0 : mask.strides[1];
    }
    if (query_ends) {
      p.query_offsets = offsets(query_ends, queries), p.key_offsets = offsets(key_ends, keys);
      require(p.sequences == 1 && query_ends.shape == key_ends.shape, "the offsets differ");
      p.sequences = query_ends.shape[2] - 1;
      p.q.batch_stride = p.k.batch_stride = p.v.batch_stride = p.out.batch_stride = 0;
    }
    if (bias) {
      const Matrix by_distance = parameter(bias, heads, bias.shape[2], Element::f32);
      p.bias = {reinterpret_cast<float*>(by_distance.data),
                {0, by_distance.row_stride, 0, by_distance.col_stride},
                (by_distance.cols - 1) / 2};
    }
    p.reach_back = step.reach_back, p.reach_ahead = step.reach_ahead;
    p.scale = step.scale.value_or(std::pow(rows.cols / heads, -0.5));
    p.dropout = next_dropout();
    record(&Kernels::attention_forward, std::move(p));
    workspace.release(stats);
    return out;
  }

  Value rotary(const Tensor& x, const Tensor& cos_sin) {
    const Matrix rows = all_rows(x), angles = all_rows(cos_sin);
    require(angles.rows == rows.rows && angles.cols % 2 == 0 && rows.cols % angles.cols == 0,
            "the cosines and sines do not fit the heads");
    const Value out = output(x.element, x.shape);
    launch_(&Kernels::rotary, Rotary{rows, angles, all_rows(out.tensor), false});
    return out;
  }

  Value pairwise(const Step& step, const Tensor& a, const Tensor& b) {
    const Matrix first = all_rows(a), second = beside(a, b);
    require(bool(second), "an operand is missing");
    const Value out = output(a.element, a.shape);
    if (step.op == Op::add) {
      launch_(&Kernels::add, first, second, all_rows(out.tensor));
    } else {
      launch_(&Kernels::gate,
              Gate{first, second, all_rows(out.tensor), {}, {}, {}, step.activation});
    }
    return out;
  }

  Value take(const Tensor& x, const Tensor& numbers) {
    const Matrix whole = all_rows(x), rows = leading(whole, whole.rows, next_size());
    const std::vector<Index> chosen = indices(numbers, rows.rows);
    const Value out = output(x.element, {1, numbers.shape[2], rows.cols});
    launch_(&Kernels::embedding_forward, chosen, rows, all_rows(out.tensor));
    return out;
  }

  Value put(const Tensor& cache, const Tensor& slots, const Tensor& x) {
    const Matrix target = one_sequence(cache), rows = all_rows(x);
    const std::vector<Index> places = indices(slots, target.rows);
    const Shape wanted{cache.shape[0], slots.shape[2], target.cols};
    require(x.shape == wanted && x.element == cache.element && rows.col_stride == 1 &&
                target.col_stride == 1,
            "the rows do not fit the cache");
    const Index size = size_of(rows.dtype), tokens = x.shape[1];
    for (Index row = 0; launch_.kernels && row < rows.rows; ++row) {
      std::memmove(target.at(places[row % tokens], 0) + row / tokens * cache.strides[0] * size,
                   rows.at(row, 0), rows.cols * size);
    }
    Tensor filled = cache;
    filled.shape[1] = places.back() + 1;
    return {filled};
  }

  // An operand that may be left out, and otherwise has x's very shape.
  Matrix beside(const Tensor& x, const Tensor& other) const {
    require(!other || other.shape == x.shape, "operands differ in shape");
    return parameter(other, x.shape[0] * x.shape[1], x.shape[2], x.element);
  }

  Matrix parameter(const Tensor& operand, Index rows, Index cols, Element element) const {
    require(!operand || operand.element == element || run_.autocast_, "operands differ in dtype");
    return operand ? leading(all_rows(operand), rows, cols) : Matrix{};
  }

  template <class Kernel, class Call>
  void record(Kernel kernel, Call call) {
    launch_(kernel, call);
    tape.back().call = std::move(call);
  }

  Index next_size() {
    require(sizes_used_ < current_->sizes.size(), "a size is missing");
    return current_->sizes[sizes_used_++];
  }

  Dropout next_dropout() {
    if (current_->dropouts.empty()) return {};
    require(dropouts_used_ < current_->dropouts.size(), "a dropout is missing");
    return current_->dropouts[dropouts_used_++];
  }

  // For the result of the step in hand.
  Value output(Element element, Shape shape) {
    const Plan& plan = *current_->plan;
    if (current_ == &run_.launches_.back() && tape.size() == plan.steps.size())
      return {dense(result_, element, shape)};
    return plan.is_kept[tape.size()] ? kept(element, shape) : workspace.fresh(element, shape);
  }

  Value kept(Element element, Shape shape) {
    if (!run_.for_backward_) return workspace.fresh(element, shape);
    const Index start = std::exchange(kept_bytes, kept_bytes + padded_bytes(element, shape));
    return {dense(kept_ ? kept_ + start : &nowhere, element, shape)};
  }

  const Run& run_;
  const Launcher launch_;
  char *const kept_, *const result_;
  const Launch* current_ = nullptr;
  std::size_t sizes_used_ = 0, dropouts_used_ = 0;
};

Plan::Plan(std::vector<Step> recorded)
    : steps(std::move(recorded)), last_reader(steps.size() + 1), is_kept(steps.size() + 1) {
  require(!steps.empty() && steps.back().op != Op::put, "a plan must end with a new tensor");
  constexpr std::size_t kOperands[] = {3, 4, 2, 7, 2, 2, 2, 2, 3};
  for (std::size_t number = 1; number <= steps.size(); ++number) {
    const Step& step = steps[number - 1];
    require(Op::linear <= step.op && step.op <= Op::put, "a step is unknown");
    require(step.operands.size() == kOperands[int(step.op)], "a step has the wrong operands");
    require(step.op != Op::put || step.operands[0] == kGiven, "a cache must be given");
    for (const Index reach : {step.reach_back, step.reach_ahead})
      require(0 <= reach && reach <= kLongest, "a reach is out of range");
    for (const int operand : step.operands) {
      require(kGiven <= operand && operand < Index(number), "a step reads a later one");
      if (operand == kGiven) continue;
      // Or the size of a buffer would depend on an index, which may change after it is measured.
      const bool is_cache = operand > 0 && steps[operand - 1].op == Op::put;
      require(!is_cache || (step.op == Op::attention && operand != step.operands[0]),
              "a cache holds only keys and values");
      last_reader[operand] = number;
      is_kept[operand] |= step.op != Op::norm;
    }
    is_kept[number] = step.op == Op::attention;
  }
}

Run::Run(Tensor x, std::vector<Launch> launches, bool for_backward, std::optional<Element> autocast)
    : x_(x), launches_(std::move(launches)), for_backward_(for_backward), autocast_(autocast) {
  Walk walk(*this, {}, {}, nullptr, &nowhere);
  result_shape_ = walk.through().shape;
  buffer_bytes_ = walk.workspace.buffer_bytes, kept_bytes_ = walk.kept_bytes;
}

void Run::operator()(const Kernels& kernels, char* workspace, char* kept, char* result,
                     int threads) const {
  in_one_region(threads, [&] {
    Walk(*this, {&kernels, threads}, {buffer_bytes_, workspace}, kept, result).through();
  });
}

Tape Run::tape(char* kept) const {
  Walk walk(*this, {}, {}, kept, &nowhere);
  walk.through();
  return std::move(walk.tape);
}

}  // namespace ehat
