// The leading fields of DLPack's C exchange interface, version 1, through which torch describes a
// tensor without a Python call, and without this module linking against it.
#pragma once

#include "operands.h"

namespace ehat::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1;
enum Code : std::uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kBool = 6 };

struct Description {
  char* data;
  std::int32_t device_type, device_id, dims;
  Code code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major_version, minor_version;
  const void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* tensor, Description* out);  // 0, or else a Python error is set
};

inline Element element_of(const Description& x) {
  constexpr std::pair<Code, int> kElements[] = {{kFloat, 32},  {kBfloat, 16}, {kFloat, 16},
                                                {kInt, 32},    {kInt, 64},    {kBool, 8},
                                                {kUnsigned, 8}};  // in the order of Element
  const std::pair<Code, int> own{x.code, x.bits * x.lanes};
  return Element(std::find(std::begin(kElements), std::end(kElements), own) - kElements);
}

// One that a plan cannot take gets the element `other`.
inline Tensor tensor_of(const Description& x) {
  Tensor own{&nowhere, Element::other, {1, 1, 1}, {}};
  if (!x.data || x.device_type != kCpu || x.dims > 3) return own;
  own.data = x.data + x.byte_offset, own.element = element_of(x);
  std::copy_n(x.shape, x.dims, own.shape.end() - x.dims);
  std::copy_n(x.strides, x.dims, own.strides.end() - x.dims);
  return own;
}

}  // namespace ehat::dlpack
