#include "plan.h"

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "runtime.h"

namespace ehat {
namespace {

constexpr Index kLongest = 1 << 30, kLine = 64;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

DType dtype_of(const Tensor& x) {
  require(x && x.element <= Element::f16, "an operand holds no floats");
  for (const Index size : x.shape) require(0 < size && size <= kLongest, "a size is out of range");
  return DType(x.element);
}

Matrix one_sequence(const Tensor& x) {
  return {x.data, dtype_of(x), x.shape[1], x.shape[2], x.strides[1], x.strides[2]};
}

Matrix all_rows(const Tensor& x) {
  Matrix rows = one_sequence(x);
  if (x.shape[1] == 1) rows.row_stride = x.strides[0];
  require(x.shape[0] == 1 || x.strides[0] == rows.rows * rows.row_stride, "rows are uneven");
  rows.rows *= x.shape[0];
  return rows;
}

Matrix leading(Matrix m, Index rows, Index cols) {
  require(0 < rows && rows <= m.rows && 0 < cols && cols <= m.cols, "a block is out of range");
  return m.rows = rows, m.cols = cols, m;
}

// An operand that may be left out, and otherwise has x's very shape.
Matrix beside(const Tensor& x, const Tensor& other) {
  require(!other || (other.shape == x.shape && other.element == x.element), "operands differ");
  return other ? all_rows(other) : Matrix{};
}

Matrix parameter(const Tensor& own, Index rows, Index cols, Element element) {
  require(!own || own.element == element, "a parameter has another dtype");
  return own ? leading(all_rows(own), rows, cols) : Matrix{};
}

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

// Goes through a run's steps. Without kernels it only checks them, and measures their buffers.
class Walk {
 public:
  Walk() = default;
  Walk(const Kernels& kernels, int threads, std::vector<char*> buffers)
      : kernels_(&kernels), threads_(threads), buffers_(std::move(buffers)) {}

  Tensor through(const Tensor& x, const std::vector<Launch>& launches) {
    Value value{x};
    for (const Launch& launch : launches) value = through(value, launch);
    require(value.buffer >= 0 && value.tensor.element == x.element, "the result is not a new x");
    return value.tensor;
  }

  std::vector<Index> buffer_bytes;

 private:
  struct Value {
    Tensor tensor;
    int buffer = -1;
  };

  Value through(const Value& input, const Launch& launch) {
    std::vector<Value> values{input};
    auto given = launch.given.begin();
    size_ = launch.sizes.begin(), sizes_end_ = launch.sizes.end();
    for (const Step& step : launch.plan->steps) {
      Operands in;
      for (std::size_t i = 0; i < step.operands.size(); ++i) {
        const int number = step.operands[i];
        require(number != kGiven || given != launch.given.end(), "a tensor is missing");
        in[i] = number == kGiven ? *given++ : values[number].tensor;
      }
      const Value result = call(step, in);
      for (const int number : step.operands) {
        if (number != kGiven && launch.plan->last_reader[number] == values.size())
          release(values[number]);
      }
      values.push_back(result);
    }
    return values.back();
  }

  using Operands = std::array<Tensor, 7>;

  Value call(const Step& step, const Operands& in) {
    switch (step.op) {
      case Op::linear:
        return linear(step, in[0], in[1], in[2]);
      case Op::norm:
        return norm(step, in[0], in[1], in[2], in[3]);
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
    const Matrix left = all_rows(x), right = parameter(weight, outputs, left.cols, x.element);
    require(bool(right), "a weight is missing");
    const Value out = fresh(x.element, {x.shape[0], x.shape[1], outputs});
    launch(&Kernels::matmul, Matmul{{left},
                                    {right},
                                    all_rows(out.tensor),
                                    parameter(bias, 1, outputs, x.element),
                                    {},
                                    {},
                                    step.activation,
                                    {},
                                    {},
                                    x.element == Element::bf16});
    return out;
  }

  // An RMSNorm is scaled as if the channels that its weight has to spare were zero.
  Value norm(const Step& step, const Tensor& x, const Tensor& residual, const Tensor& weight,
             const Tensor& bias) {
    const Matrix rows = all_rows(x);
    const Element element = weight.element == Element::f32 ? Element::f32 : x.element;
    const double share = step.is_rms && weight ? 1. * weight.shape[2] / rows.cols : 1;
    const Value out = fresh(x.element, x.shape);
    launch(&Kernels::layer_norm_forward,
           LayerNorm{rows, beside(x, residual), parameter(weight, 1, rows.cols, element),
                     parameter(bias, 1, rows.cols, element), Matrix{}, all_rows(out.tensor),
                     step.eps, Dropout{}, step.is_rms, static_cast<float>(std::pow(share, 0.5))});
    return out;
  }

  Value head_norm(const Step& step, const Tensor& x, const Tensor& weight) {
    const Matrix rows = all_rows(x);
    const Index size = all_rows(weight).cols;
    require(rows.cols % size == 0 && rows.col_stride == 1, "heads do not fill the width");
    const Tensor heads{
        x.data, x.element, {rows.rows, rows.cols / size, size}, {rows.row_stride, size, 1}};
    const Value out = norm(step, heads, {}, weight, {});
    return {dense(out.tensor.data, x.element, x.shape), out.buffer};
  }

  Value attention(const Step& step, const Operands& in) {
    const auto& [q, k, v, mask, query_ends, key_ends, bias] = in;
    const Index heads = next_size(), key_heads = next_size(), keys = next_size();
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
    const Value out = fresh(q.element, q.shape), stats = fresh(Element::f32, {heads, 2, rows.rows});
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
      const Matrix own = parameter(bias, heads, bias.shape[2], Element::f32);
      p.bias = {reinterpret_cast<float*>(own.data),
                {0, own.row_stride, 0, own.col_stride},
                (own.cols - 1) / 2};
    }
    p.reach_back = step.reach_back, p.reach_ahead = step.reach_ahead;
    p.scale = step.scale.value_or(std::pow(rows.cols / heads, -0.5));
    launch(&Kernels::attention_forward, p);
    release(stats);
    return out;
  }

  Value rotary(const Tensor& x, const Tensor& turns) {
    const Matrix rows = all_rows(x), own = all_rows(turns);
    require(own.rows == rows.rows && own.cols % 2 == 0 && rows.cols % own.cols == 0,
            "the turns do not fit the heads");
    const Value out = fresh(x.element, x.shape);
    launch(&Kernels::rotary, Rotary{rows, own, all_rows(out.tensor), false});
    return out;
  }

  Value pairwise(const Step& step, const Tensor& a, const Tensor& b) {
    const Matrix first = all_rows(a), second = beside(a, b);
    require(bool(second), "an operand is missing");
    const Value out = fresh(a.element, a.shape);
    if (step.op == Op::add) {
      launch(&Kernels::add, first, second, all_rows(out.tensor));
    } else {
      launch(&Kernels::gate,
             Gate{first, second, all_rows(out.tensor), {}, {}, {}, step.activation});
    }
    return out;
  }

  Value take(const Tensor& x, const Tensor& numbers) {
    const Matrix rows = all_rows(x);
    const std::vector<Index> chosen = indices(numbers, rows.rows);
    const Value out = fresh(x.element, {1, numbers.shape[2], rows.cols});
    launch(&Kernels::embedding_forward, chosen, rows, all_rows(out.tensor));
    return out;
  }

  Value put(const Tensor& cache, const Tensor& slots, const Tensor& x) {
    const Matrix target = one_sequence(cache), rows = all_rows(x);
    const std::vector<Index> places = indices(slots, target.rows);
    const std::array<Index, 3> wanted{cache.shape[0], slots.shape[2], target.cols};
    require(x.shape == wanted && x.element == cache.element && rows.col_stride == 1 &&
                target.col_stride == 1,
            "the rows do not fit the cache");
    const Index size = size_of(rows.dtype), tokens = x.shape[1];
    for (Index row = 0; kernels_ && row < rows.rows; ++row) {
      std::memmove(target.at(places[row % tokens], 0) + row / tokens * cache.strides[0] * size,
                   rows.at(row, 0), rows.cols * size);
    }
    return {cache};
  }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, const Arguments&... arguments) {
    if (kernels_) (kernels_->*kernel)(arguments..., threads_);
  }

  Index next_size() {
    require(size_ != sizes_end_, "a size is missing");
    return *size_++;
  }

  static Tensor dense(char* data, Element element, std::array<Index, 3> shape) {
    return {data, element, shape, {shape[1] * shape[2], shape[2], 1}};
  }

  // In the first buffer that is free, which is likely to be in the cache still.
  Value fresh(Element element, std::array<Index, 3> shape) {
    alignas(float) static char nowhere;
    require(1. * shape[0] * shape[1] * shape[2] < 0x1p40, "a result is too large");
    const std::size_t buffer = std::find(is_busy_.begin(), is_busy_.end(), 0) - is_busy_.begin();
    if (buffer == is_busy_.size()) is_busy_.push_back(0), buffer_bytes.push_back(0);
    is_busy_[buffer] = 1;
    const Index bytes = shape[0] * shape[1] * shape[2] * size_of(DType(element));
    buffer_bytes[buffer] = std::max(buffer_bytes[buffer], bytes);
    return {dense(kernels_ ? buffers_[buffer] : &nowhere, element, shape), int(buffer)};
  }

  void release(const Value& value) {
    if (value.buffer >= 0) is_busy_[value.buffer] = 0;
  }

  const Kernels* kernels_ = nullptr;
  int threads_ = 1;
  std::vector<char*> buffers_;
  std::vector<char> is_busy_;
  std::vector<Index>::const_iterator size_, sizes_end_;
};

}  // namespace

Plan::Plan(std::vector<Step> own) : steps(std::move(own)), last_reader(steps.size() + 1) {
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
      if (operand != kGiven) last_reader[operand] = number;
    }
  }
}

Run::Run(Tensor x, std::vector<Launch> launches) : x_(x), launches_(std::move(launches)) {
  Walk walk;
  result_shape_ = walk.through(x_, launches_).shape;
  for (const Index bytes : walk.buffer_bytes)
    buffer_starts_.push_back(buffer_starts_.back() + round_up(bytes, kLine));
}

void Run::operator()(const Kernels& kernels, char* workspace, char* result, int threads) const {
  std::vector<char*> buffers;
  for (const Index start : buffer_starts_) buffers.push_back(workspace + start);
  in_one_region(threads, [&] {
    const Tensor last = Walk(kernels, threads, buffers).through(x_, launches_);
    std::memcpy(result, last.data, last.shape[0] * last.strides[0] * size_of(DType(last.element)));
  });
}

}  // namespace ehat
