// torch's tensors through DLPack's C exchange interface, version 1, which needs no Python call and
// no linking against torch. The structures have the leading fields of DLPack's own.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "pool.h"

namespace ehat::dlpack {

namespace py = pybind11;

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1;
enum Code : std::uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kBool = 6 };
constexpr std::pair<Code, int> kElements[] = {{kFloat, 32},  {kBfloat, 16}, {kFloat, 16},
                                              {kInt, 32},    {kInt, 64},    {kBool, 8},
                                              {kUnsigned, 8}};  // in the order of Element

struct Description {
  char* data;
  std::int32_t device_type, device_id, dims;
  Code code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

struct Owned {
  std::uint32_t major_version, minor_version;
  void* owner;
  void (*release)(Owned*);
  std::uint64_t flags;
  Description description;
};

// Its functions return 0, or else set a Python error.
struct Exchange {
  std::uint32_t major_version, minor_version;
  const void *older, *allocate, *export_owned;
  int (*adopt)(Owned*, PyObject** tensor);
  int (*describe)(PyObject* tensor, Description* out);
};

inline const Exchange* exchange = nullptr;
inline PyTypeObject* tensor_type = nullptr;

inline void meet_torch() {
  const py::object type = py::module_::import("torch").attr("Tensor");
  exchange = py::capsule(type.attr("__dlpack_c_exchange_api__")).get_pointer<Exchange>();
  if (exchange->major_version != kMajorVersion || !exchange->describe)
    throw py::import_error("this torch's version of DLPack is unknown");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

// It has no data unless the tensor lies in CPU memory.
inline Description describe(py::handle tensor) {
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("expected a tensor");
  Description described{};
  if (exchange->describe(tensor.ptr(), &described) != 0)
    PyErr_Clear(), described = {};  // it has no storage
  described.data = described.data && described.device_type == kCpu
                       ? described.data + described.byte_offset
                       : nullptr;
  return described;
}

inline Element element_of(const Description& x) {
  const std::pair<Code, int> dtype{x.code, x.bits * x.lanes};
  return Element(std::find(std::begin(kElements), std::end(kElements), dtype) - kElements);
}

// One that a plan cannot take gets the element `other`.
inline Tensor tensor_of(const Description& x) {
  Tensor converted{&nowhere, Element::other, {1, 1, 1}, {}};
  if (!x.data || x.dims > 3) return converted;
  converted.data = x.data, converted.element = element_of(x);
  std::copy_n(x.shape, x.dims, converted.shape.end() - x.dims);
  std::copy_n(x.strides, x.dims, converted.strides.end() - x.dims);
  return converted;
}

// All of a contiguous tensor's elements.
inline Matrix one_row(const Description& x) {
  Index length = 1;
  bool is_dense = x.data;
  for (int dim = x.dims - 1; dim >= 0; length *= x.shape[dim--])
    is_dense &= x.shape[dim] == 1 || x.strides[dim] == length;
  require(is_dense || length == 0, "a tensor is not contiguous in CPU memory, or has no storage");
  require(element_of(x) <= Element::f16, "a tensor holds no floats");
  return {x.data, DType(element_of(x)), 1, length, 0, 1};
}

// A contiguous tensor whose memory returns to the pool with its last user. None if there is no
// room.
inline py::object empty_in(std::shared_ptr<Pool> pool, std::vector<Index> shape, int element) {
  struct Block {
    std::shared_ptr<Pool> pool;
    std::vector<Index> shape, strides;
    Index bytes;
    Owned owned;
  };
  require(0 <= element && Element(element) < Element::other, "an element is unknown");
  const auto [code, bits] = kElements[element];
  const auto dims = std::int32_t(shape.size());
  std::vector<Index> strides(dims);
  Index length = 1;
  for (int dim = dims - 1; dim >= 0; length *= shape[dim--]) {
    if (shape[dim] <= 0 || shape[dim] > (Index{1} << 48) / length) return py::none();
    strides[dim] = length;
  }
  std::unique_ptr<Block> block(
      new Block{pool, std::move(shape), std::move(strides), length * bits / 8, {}});
  char* const data = pool->take(block->bytes);
  if (!data) return py::none();
  const auto release = [](Owned* owned) {
    const std::unique_ptr<Block> freed(static_cast<Block*>(owned->owner));
    freed->pool->give_back(owned->description.data, freed->bytes);
  };
  const Description description{
      data, kCpu, 0, dims, code, std::uint8_t(bits), 1, block->shape.data(), block->strides.data(),
      0};
  block->owned = {kMajorVersion, 0, block.get(), release, 0, description};
  PyObject* tensor = nullptr;
  if (exchange->adopt(&block.release()->owned, &tensor) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(tensor);
}

}  // namespace ehat::dlpack
