// Python bindings. They take addresses, so this module is private to ehat_kernels.backends.cuda.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "attention.cuh"
#include "linear.cuh"

namespace {

using namespace ehat;

using Address = std::uintptr_t;
using ArrayArg = std::pair<Address, int>;            // (address, dtype)
using SizeArg = std::pair<int, Address>;             // (capacity, address)
using BatchArg = std::tuple<Address, Index, Index>;  // (address, batch stride, row stride)
using TargetArg = std::pair<int, Address>;           // (device, stream)
using ProjectionArg = std::tuple<Address, Index, ArrayArg, Index, ArrayArg>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

Array array(ArrayArg a) { return {pointer(a.first), DType(a.second)}; }
Size size(SizeArg s) { return {s.first, pointer<int>(s.second)}; }
Batch batch(BatchArg b) { return {pointer(std::get<0>(b)), std::get<1>(b), std::get<2>(b)}; }
Target target(TargetArg t) { return {t.first, reinterpret_cast<cudaStream_t>(t.second)}; }

void bind_linear(ArrayArg x, Index x_row_stride, Index x_col_stride,
                 const std::vector<ProjectionArg>& projections, int weight_dtype,
                 bool is_transposed, SizeArg rows, SizeArg out_features, SizeArg in_features,
                 int activation, TargetArg where) {
  const int count = static_cast<int>(projections.size());
  if (count < 1 || count > 3) throw std::invalid_argument("a launch takes 1 to 3 weights");
  Linear p{array(x),   x_row_stride,       x_col_stride,      {},
           size(rows), size(out_features), size(in_features), Activation(activation)};
  for (int i = 0; i < count; ++i) {
    const auto& [weight, weight_stride, bias, bias_stride, out] = projections[i];
    p.projections[i] = {pointer(weight), weight_stride, array(bias), bias_stride, array(out)};
  }
  linear(p, count, DType(weight_dtype), is_transposed, target(where));
}

void bind_decode(BatchArg q, BatchArg k, BatchArg v, ArrayArg out, Address stats, Address key_mask,
                 int sequences, SizeArg keys, SizeArg heads, SizeArg width, SizeArg key_heads,
                 int reach_back, bool has_scale, std::pair<float, Address> scale, TargetArg where) {
  decode({batch(q), batch(k), batch(v), array(out), pointer<float>(stats),
          pointer<std::uint8_t>(key_mask), sequences, size(keys), size(heads), size(width),
          size(key_heads), reach_back, has_scale, scale.first, pointer<float>(scale.second)},
         target(where));
}

// Raises if this build cannot run on the current device, as with too old a driver or card.
void check_device() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, decode_kernel<float>));
}

}  // namespace

PYBIND11_MODULE(_cuda, m) {
  m.attr("MAX_ROWS") = kMaxRows;
  m.attr("RUNTIME_VERSION") = CUDART_VERSION;
  m.def("linear", bind_linear);
  m.def("decode", bind_decode);
  m.def("check_device", check_device);
}
