// A plan's tensors as the kernels' matrices, each checked, and the buffers for its results.
#pragma once

#include <stdexcept>

#include "plan.h"

namespace ehat {

constexpr Index kLongest = 1 << 30, kCacheLine = 64;

// The address of a tensor that is only being measured.
alignas(float) inline char nowhere;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline DType dtype_of(const Tensor& x) {
  require(x && x.element <= Element::f16, "an operand holds no floats");
  for (const Index size : x.shape) require(0 < size && size <= kLongest, "a size is out of range");
  return DType(x.element);
}

inline Matrix one_sequence(const Tensor& x) {
  return {x.data, dtype_of(x), x.shape[1], x.shape[2], x.strides[1], x.strides[2]};
}

inline Matrix all_rows(const Tensor& x) {
  Matrix rows = one_sequence(x);
  if (x.shape[1] == 1) rows.row_stride = x.strides[0];
  require(x.shape[0] == 1 || x.strides[0] == rows.rows * rows.row_stride, "rows are uneven");
  rows.rows *= x.shape[0];
  return rows;
}

inline Matrix leading(Matrix m, Index rows, Index cols) {
  require(0 < rows && rows <= m.rows && 0 < cols && cols <= m.cols, "a block is out of range");
  return m.rows = rows, m.cols = cols, m;
}

inline Tensor dense(char* data, Element element, Shape shape) {
  return {data, element, shape, {shape[1] * shape[2], shape[2], 1}};
}

inline Index padded_bytes(Element element, Shape shape) {
  require(1. * shape[0] * shape[1] * shape[2] < 0x1p40, "a result is too large");
  return round_up(shape[0] * shape[1] * shape[2] * size_of(DType(element)), kCacheLine);
}

struct Value {
  Tensor tensor;
  int buffer = -1;  // of the workspace, if it lies there
};

// A first walk measures the buffers, and a second, which asks for the same, uses them.
class Workspace {
 public:
  Workspace() = default;
  Workspace(const std::vector<Index>& measured, char* data) {
    for (const Index bytes : measured) starts_.push_back(data), data += bytes;
  }

  // In the first buffer that is free, which is likely to be in the cache still.
  Value fresh(Element element, Shape shape) {
    const std::size_t buffer = std::find(is_busy_.begin(), is_busy_.end(), 0) - is_busy_.begin();
    if (buffer == is_busy_.size()) is_busy_.push_back(0), buffer_bytes.push_back(0);
    is_busy_[buffer] = 1;
    buffer_bytes[buffer] = std::max(buffer_bytes[buffer], padded_bytes(element, shape));
    return {dense(starts_.empty() ? &nowhere : starts_[buffer], element, shape), int(buffer)};
  }

  void release(const Value& value) {
    if (value.buffer >= 0) is_busy_[value.buffer] = 0;
  }

  std::vector<Index> buffer_bytes;

 private:
  std::vector<char*> starts_;
  std::vector<char> is_busy_;
};

// Without kernels, it calls nothing.
struct Launcher {
  const Kernels* kernels = nullptr;
  int threads = 1;

  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, const Arguments&... arguments) const {
    if (kernels) (kernels->*kernel)(arguments..., threads);
  }
};

}  // namespace ehat
