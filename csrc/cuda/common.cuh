// Loads, stores and launches. The kernels use nothing but thread ids, shared memory, barriers and
// shuffles, so that the tests can also compile them for the host and run them under sanitizers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ehat {

using Index = std::int64_t;

constexpr int kWarp = 32;

enum class DType { f32, bf16, f16 };

// A number, or with `at`, one in device memory that is clamped to that number.
struct Size {
  int capacity;
  const int* at;

  __device__ int get() const {
    if (at == nullptr) return capacity;
    const int value = *at;
    return value < 0 ? 0 : value < capacity ? value : capacity;
  }
};

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline float widen(__half value) { return __half2float(value); }

// An array whose dtype is known only at run time, for all but the streamed operand.
struct Array {
  void* data;
  DType dtype;

  __device__ float load(Index i) const {
    if (dtype == DType::f32) return static_cast<const float*>(data)[i];
    if (dtype == DType::bf16) return widen(static_cast<const __nv_bfloat16*>(data)[i]);
    return widen(static_cast<const __half*>(data)[i]);
  }
  __device__ void store(Index i, float value) const {
    if (dtype == DType::f32) {
      static_cast<float*>(data)[i] = value;
    } else if (dtype == DType::bf16) {
      static_cast<__nv_bfloat16*>(data)[i] = __float2bfloat16(value);
    } else {
      static_cast<__half*>(data)[i] = __float2half(value);
    }
  }
};

// Widens source[0..count) into `values`, and zeroes the rest. A whole, aligned run is one load.
template <class T, int kLength>
__device__ inline void load_run(const T* source, int count, float (&values)[kLength]) {
  struct alignas(sizeof(T) * kLength) Run {
    T elements[kLength];
  };
  if (count >= kLength && reinterpret_cast<std::uintptr_t>(source) % sizeof(Run) == 0) {
    const Run run = *reinterpret_cast<const Run*>(source);
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = widen(run.elements[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = i < count ? widen(source[i]) : 0.f;
  }
}

// The sum over every kStep-th of an aligned group of kLanes lanes. The whole warp must call it.
template <int kLanes, int kStep = 1>
__device__ inline float group_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance >= kStep; distance /= 2)
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

struct Target {
  int device;
  cudaStream_t stream;
};

// Launches on the target's device, and leaves the thread's current device as it was.
template <class Problem>
void launch(void (*kernel)(Problem), dim3 grid, int threads, Problem problem, Target target) {
  if (grid.x == 0) return;
  int current = 0;
  check(cudaGetDevice(&current));
  if (current != target.device) check(cudaSetDevice(target.device));
  void* arguments[] = {&problem};
  const cudaError_t status =
      cudaLaunchKernel(kernel, grid, dim3(threads), arguments, 0, target.stream);
  if (current != target.device) check(cudaSetDevice(current));
  check(status);
}

// Calls body with a value of the C++ type that `dtype` names.
template <class Body>
void with_type(DType dtype, Body body) {
  if (dtype == DType::f32) return body(float{});
  if (dtype == DType::bf16) return body(__nv_bfloat16{});
  body(__half{});
}

}  // namespace ehat
