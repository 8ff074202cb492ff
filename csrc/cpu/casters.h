// How the bindings read their Python arguments.
#pragma once

#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "dlpack.h"

namespace pybind11::detail {

using namespace ehat;

// (address, dtype, rows, columns, row stride, column stride), or None
template <>
struct type_caster<Matrix> {
  PYBIND11_TYPE_CASTER(Matrix, const_name("Matrix"));
  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto [address, dtype, rows, cols, row_stride, col_stride] =
        source.cast<std::tuple<std::uintptr_t, int, Index, Index, Index, Index>>();
    value = {reinterpret_cast<char*>(address), DType(dtype), rows, cols, row_stride, col_stride};
    return true;
  }
};

// (matrix, batch stride)
template <>
struct type_caster<Batch> {
  PYBIND11_TYPE_CASTER(Batch, const_name("Batch"));
  bool load(handle source, bool) {
    std::tie(value.matrix, value.batch_stride) = source.cast<std::pair<Matrix, Index>>();
    return true;
  }
};

// (address, strides, reach)
template <>
struct type_caster<Bias> {
  PYBIND11_TYPE_CASTER(Bias, const_name("Bias"));
  bool load(handle source, bool) {
    const auto [address, strides, reach] =
        source.cast<std::tuple<std::uintptr_t, std::array<Index, 4>, Index>>();
    value = {reinterpret_cast<float*>(address), strides, reach};
    return true;
  }
};

// (rate, seed)
template <>
struct type_caster<Dropout> {
  PYBIND11_TYPE_CASTER(Dropout, const_name("Dropout"));
  bool load(handle source, bool) {
    std::tie(value.rate, value.seed) = source.cast<std::pair<float, std::uint64_t>>();
    return true;
  }
};

// (parameter, gradient, both moments, step): torch tensors, which the caller keeps alive
template <>
struct type_caster<AdamWSlot> {
  PYBIND11_TYPE_CASTER(AdamWSlot, const_name("AdamWSlot"));
  bool load(handle source, bool) {
    const auto tensors = source.cast<std::array<handle, 5>>();
    auto tensor = tensors.begin();
    for (Matrix* row : {&value.param, &value.grad, &value.exp_avg, &value.exp_avg_sq}) {
      *row = dlpack::one_row(dlpack::describe(*tensor++));
      require(row->dtype == value.param.dtype && row->cols == value.param.cols,
              "a gradient or a moment is unlike its parameter");
    }
    const Matrix step = dlpack::one_row(dlpack::describe(*tensor));
    require(step.dtype == DType::f32 && step.cols == 1, "a step count is not one float32");
    value.step = *reinterpret_cast<const float*>(step.data);
    return true;
  }
};

// A torch tensor, which the caller keeps alive, or None.
template <>
struct type_caster<Tensor> {
  PYBIND11_TYPE_CASTER(Tensor, const_name("Tensor"));
  bool load(handle source, bool) {
    if (!source.is_none()) value = dlpack::tensor_of(dlpack::describe(source));
    return true;
  }
};

// (plan, tensors, sizes, dropouts)
template <>
struct type_caster<Launch> {
  PYBIND11_TYPE_CASTER(Launch, const_name("Launch"));
  bool load(handle source, bool) {
    std::tie(value.plan, value.given, value.sizes, value.dropouts) = source.cast<
        std::tuple<const Plan*, std::vector<Tensor>, std::vector<Index>, std::vector<Dropout>>>();
    return true;
  }
};

}  // namespace pybind11::detail
