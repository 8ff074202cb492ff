// Stands in for CUDA's runtime header, so that csrc/cuda compiles as host C++20 and runs under
// sanitizers. Blocks run one at a time, with a thread per lane.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#include <barrier>
#include <deque>
#include <thread>
#include <vector>

#undef __global__
#undef __shared__
#undef __launch_bounds__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

namespace shim {

struct Warp {
  std::barrier<> barrier{32};
  float values[2][32];  // used in turn, so that one barrier serves a shuffle
};

inline thread_local std::barrier<>* block_barrier;
inline thread_local Warp* warp;
inline thread_local int turn = 0;
inline int current_device = 0;
constexpr int kDevices = 2;

}  // namespace shim

inline thread_local uint3 threadIdx, blockIdx;

inline void __syncthreads() { shim::block_barrier->arrive_and_wait(); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  const unsigned lane = threadIdx.x % 32;
  float* values = shim::warp->values[shim::turn ^= 1];
  values[lane] = value;
  shim::warp->barrier.arrive_and_wait();
  return values[lane ^ distance];
}

template <class Problem>
cudaError_t cudaLaunchKernel(void (*kernel)(Problem), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  std::barrier<> within_block(block.x), between_blocks(block.x);
  std::deque<shim::Warp> warps(block.x / 32);
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < block.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = {thread, 0, 0};
      shim::block_barrier = &within_block;
      shim::warp = &warps[thread / 32];
      for (unsigned i = 0; i < grid.x * grid.y; ++i) {
        blockIdx = {i % grid.x, i / grid.x, 0};
        kernel(*static_cast<Problem*>(arguments[0]));
        between_blocks.arrive_and_wait();
      }
    });
  }
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

extern "C" {
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid device ordinal"; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = shim::current_device;
  return cudaSuccess;
}
inline cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= shim::kDevices) return cudaErrorInvalidDevice;
  shim::current_device = device;
  return cudaSuccess;
}
}
