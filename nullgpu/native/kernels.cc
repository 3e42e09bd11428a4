// Kernels of the CUDA runtime, of cuBLAS and of Triton. Each is counted, and none runs.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <tuple>
#include <unordered_map>

#include "gpu.h"

namespace nullgpu {
namespace {

auto& names = *new std::unordered_map<const void*, const char*>;
thread_local std::tuple<dim3, dim3, size_t, void*> configuration;  // what <<<...>>> was given
thread_local void* blas_stream = nullptr;

cudaError_t launch_named(const void* kernel, void* stream) {
  auto held = lock();
  launch_kernel(stream, "kernel", names[kernel]);
  return cudaSuccess;
}

}  // namespace

extern "C" {

// What nvcc's generated code calls.

void** __cudaRegisterFatBinary(void*) { return new void*; }

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  auto held = lock();
  names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  std::tie(*grid, *block, *shared, *stream) = configuration;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_named(kernel, stream);
}

// The runtime.

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_named(kernel, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel, void**) {
  return launch_named(kernel, launch->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->maxDynamicSharedSizeBytes = 227 << 10;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t shared, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

// The driver, through which Triton and torch's own run-time compiler load and launch their kernels.

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  auto held = lock();
  char* kept = strdup(name);
  *kernel = reinterpret_cast<CUfunction>(kept);
  names[kept] = kept;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  launch_named(kernel, stream);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction kernel, void**, void**) {
  launch_named(kernel, launch->hStream);
  return CUDA_SUCCESS;
}

// cuBLAS. Its functions return 0 for success, and its handles are opaque.

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

int cublasSetStream_v2(void*, void* stream) {
  blas_stream = stream;
  return 0;
}

// The build makes every matrix or vector product of cuBLAS call this.
int null_blas_product() {
  auto held = lock();
  launch_kernel(blas_stream, "kernel", "cuBLAS");
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, size_t, void* stream) {
  auto held = lock();
  launch_kernel(stream, "kernel", "cuBLASLt");
  return 0;
}

}  // extern "C"
}  // namespace nullgpu
