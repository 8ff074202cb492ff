// Random matrices in allocations of exactly their size, so that a sanitizer sees any stray access.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <random>
#include <stdexcept>
#include <string>

#include "../../csrc/cpu/api.h"

namespace ehat {

// One call's kernels and its source of choices, which are the same with every standard library.
struct Trial {
  const Kernels& kernels;
  std::mt19937_64 bits;

  Index between(Index low, Index high) { return low + bits() % (high - low + 1); }
  bool one_in(Index count) { return between(1, count) == 1; }
  int threads() { return between(1, 3); }
  DType dtype() { return one_in(2) ? DType::f32 : one_in(2) ? DType::bf16 : DType::f16; }
  Dropout dropout() { return {one_in(2) ? 0 : between(1, 8) / 8.f, bits()}; }

  // Mostly within a few vectors, but sometimes across the kernels' blocks.
  Index size(Index least, Index most) {
    return between(least, std::min(most, one_in(8) ? most : one_in(3) ? 5 : Index{50}));
  }
};

// The mask of dropout.h, one element at a time.
inline double dropout_factor(const Dropout& dropout, Index stream, Index row, Index col) {
  const auto mix = [](std::uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
  };
  const std::uint64_t odd = 0x9e3779b9,
                      key = mix(mix(row + dropout.seed) ^ ((dropout.seed >> 32) + stream * odd));
  return mix(key ^ col * odd) >> 8 >= dropout.rate * 0x1p24 ? 1 / (1. - dropout.rate) : 0;
}

class Array {
 public:
  // Multiples of 1/16 up to 2, which every dtype holds exactly, under any strides.
  static Array input(Trial& trial, Index rows, Index cols) {
    const bool transposed = trial.one_in(4);
    const Index near = trial.one_in(8) ? trial.between(0, 3) : 1;
    const Index length = transposed ? rows : cols;
    const Index far = trial.one_in(16) ? 0 : length * near + trial.between(0, 3);
    return Array(trial.dtype(), rows, cols, transposed ? near : far, transposed ? far : near)
        .randomised(trial);
  }

  static Array output(Trial& trial, Index rows, Index cols) {
    return Array(trial.dtype(), rows, cols, cols + trial.between(0, 3), 1);
  }

  static Array maybe_input(Trial& trial, Index rows, Index cols) {
    return trial.one_in(2) ? input(trial, rows, cols) : Array();
  }

  static Array maybe_output(Trial& trial, Index rows, Index cols) {
    return trial.one_in(2) ? output(trial, rows, cols) : Array();
  }

  // Every element, and every gap between them, starts as NaN.
  Array(DType dtype, Index rows, Index cols, Index row_stride, Index col_stride)
      : shape_{nullptr, dtype, rows, cols, row_stride, col_stride} {
    const Index last = rows && cols ? (rows - 1) * row_stride + (cols - 1) * col_stride : -1;
    bytes_.assign((last + 1) * size_of(dtype), kUnwritten);
  }

  Array() = default;  // an argument that is left out

  Array randomised(Trial& trial, Index least = -32) const {
    Array copy = *this;
    for (Index row = 0; row < shape_.rows; ++row) {
      for (Index col = 0; col < shape_.cols; ++col)
        copy.set(row, col, trial.between(least, 32) / 16.f);
    }
    return copy;
  }

  // Like torch's, an empty one has no address.
  operator Matrix() const {
    Matrix view = shape_;
    view.data = const_cast<char*>(bytes_.data());
    return view;
  }

  double operator()(Index row, Index col, double if_absent = 0) const {
    if (bytes_.empty()) return if_absent;
    std::uint32_t bits = 0;
    std::memcpy(&bits, Matrix(*this).at(row, col), size_of(shape_.dtype));
    if (shape_.dtype == DType::f16) {
      const int exponent = bits >> 10 & 31, fraction = (bits & 1023) + (exponent ? 1024 : 0);
      const double size = exponent == 31 ? NAN : std::ldexp(fraction, std::max(exponent, 1) - 25);
      return bits >> 15 ? -size : size;
    }
    bits <<= shape_.dtype == DType::bf16 ? 16 : 0;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  // Every element is within its dtype's rounding and `slack` of `wanted`, and no gap was written.
  template <class Wanted>
  void expect(const char* name, double slack, Wanted wanted) const {
    if (bytes_.empty()) return;
    const DType dtype = shape_.dtype;
    const double rounding = dtype == DType::f32 ? 0x1p-20 : dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
    for (Index row = 0; row < shape_.rows; ++row) {
      for (Index col = 0; col < shape_.cols; ++col) {
        const double got = (*this)(row, col), exact = wanted(row, col);
        if (std::abs(got - exact) <= rounding * std::abs(exact) + slack) continue;
        throw std::runtime_error(name + ("[" + std::to_string(row)) + ", " + std::to_string(col) +
                                 "] is " + std::to_string(got) + ", not " + std::to_string(exact));
      }
      const Matrix view = *this;
      if (row > 0 && std::any_of(view.at(row - 1, view.cols), view.at(row, 0), is_written))
        throw std::runtime_error(name + std::string(" was written between its rows"));
    }
  }

 private:
  static constexpr char kUnwritten = '\xff';
  static bool is_written(char byte) { return byte != kUnwritten; }

  void set(Index row, Index col, float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    if (shape_.dtype == DType::bf16) bits >>= 16;
    if (shape_.dtype == DType::f16 && value != 0)
      bits = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13;
    std::memcpy(Matrix(*this).at(row, col), &bits, size_of(shape_.dtype));
  }

  Matrix shape_;
  std::vector<char> bytes_;
};

// Exact results, in doubles.
struct Table {
  Table(Index rows, Index cols) : cols(cols), values(rows * cols) {}
  double& operator()(Index row, Index col) { return values[row * cols + col]; }
  Index cols;
  std::vector<double> values;
};

}  // namespace ehat
