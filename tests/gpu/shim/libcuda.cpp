// Stands in for the driver, libcuda.so.1, as far as Triton calls it to load and launch a kernel.
// Nothing runs: each launch goes to tests/support/driver.py.
#include <cuda.h>

#include <cstdint>

using OnLaunch = void (*)(CUfunction, const unsigned* shape, CUstream, void** parameters);

namespace {
void* self;
int arch, shared_limit;
OnLaunch on_launch;
uintptr_t handles;

template <class T>
CUresult answer(T* out, T value) {
  *out = value;
  return CUDA_SUCCESS;
}
}  // namespace

extern "C" {

void pretend(void* library, int capability, int shared_bytes, OnLaunch callback) {
  self = library;
  arch = capability;
  shared_limit = shared_bytes;
  on_launch = callback;
}

// Triton opens libcuda.so.1 by name to find cuLaunchKernelEx, which would reach a real driver.
void* __wrap_dlopen(const char*, int) { return self; }

CUresult cuCtxGetCurrent(CUcontext* out) { return answer(out, static_cast<CUcontext>(self)); }
CUresult cuDeviceGet(CUdevice* out, int index) { return answer(out, index); }

CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(out, arch / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(out, arch % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(out, shared_limit);
    default:
      return answer(out, 0);
  }
}

CUresult cuModuleLoadData(CUmodule* out, const void*) {
  return answer(out, reinterpret_cast<CUmodule>(++handles));
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char*) {
  return answer(out, reinterpret_cast<CUfunction>(module));
}

CUresult cuFuncGetAttribute(int* out, CUfunction_attribute attribute, CUfunction) {
  return answer(out, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

// Host memory passes for device memory.
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr address) {
  return answer(static_cast<CUdeviceptr*>(out), address);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void**) {
  const unsigned shape[] = {c->gridDimX,  c->gridDimY,  c->gridDimZ,      c->blockDimX,
                            c->blockDimY, c->blockDimZ, c->sharedMemBytes};
  on_launch(function, shape, c->hStream, parameters);
  return CUDA_SUCCESS;
}

}  // extern "C"
