// The GPUs that there seem to be: NULL_GPU_COUNT H100s, less those that CUDA_VISIBLE_DEVICES hides.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>

#include "gpu.h"

namespace nullgpu {
namespace {

thread_local int current = 0;

std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  if (const char* listed = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream numbers(listed);
    for (std::string number; getline(numbers, number, ',');) gpus.push_back(stoi(number));
  } else {
    gpus.resize(atoi(getenv("NULL_GPU_COUNT")));
    std::iota(gpus.begin(), gpus.end(), 0);
  }
  return gpus;
}

cudaDeviceProp h100(int gpu) {
  cudaDeviceProp card{};
  strcpy(card.name, "Null H100");
  card.uuid.bytes[0] = static_cast<char>(gpu + 1);
  card.pciBusID = gpu;
  card.major = 9;
  card.totalGlobalMem = 80ul << 30;
  card.memoryBusWidth = 5120;
  card.l2CacheSize = 50 << 20;
  card.unifiedAddressing = 1;
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiProcessor = 2048;
  card.maxBlocksPerMultiProcessor = 32;
  card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerBlockOptin = 227 << 10;
  card.sharedMemPerMultiprocessor = 228 << 10;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxGridSize[0] = 2147483647;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  return card;
}

// The runtime and the driver number their attributes alike.
int attribute_of(const cudaDeviceProp& card, int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return card.major;
    case cudaDevAttrMultiProcessorCount: return card.multiProcessorCount;
    case cudaDevAttrWarpSize: return card.warpSize;
    case cudaDevAttrMaxGridDimX: return card.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return card.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return card.maxGridSize[2];
    case cudaDevAttrMaxThreadsPerBlock: return card.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return card.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return card.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card.sharedMemPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return card.memoryBusWidth;
    case cudaDevAttrMemoryClockRate: return 2619000;  // kHz
    case cudaDevAttrClockRate: return 1980000;
    default: return 0;
  }
}

}  // namespace

int physical_gpu() { return visible_gpus().at(current); }

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_gpus().size();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= static_cast<int>(visible_gpus().size())) return cudaErrorInvalidDevice;
  current = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  *card = h100(visible_gpus().at(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_of(h100(0), attribute);
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute_of(h100(0), attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, current); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = device == current;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  auto held = lock();
  *total = h100(0).totalGlobalMem;
  const char* of_others = getenv("NULL_GPU_TAKEN");  // bytes that other processes are to hold
  *free = *total - allocated_bytes() - (of_others ? atol(of_others) : 0);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace nullgpu
