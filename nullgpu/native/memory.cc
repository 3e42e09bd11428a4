// Device memory is an anonymous mapping, which takes none of the host's until it is written to.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "gpu.h"

namespace nullgpu {
namespace {

using Blocks = std::map<const char*, size_t>;  // sizes, by first byte
auto& on_device = *new Blocks;
auto& pinned = *new Blocks;
thread_local bool in_operator = false;

cudaError_t allocate(Blocks& blocks, void** memory, size_t bytes) {
  auto held = lock();
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(nullptr, std::max<size_t>(bytes, 1), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  blocks[static_cast<char*>(*memory)] = bytes;
  return cudaSuccess;
}

// As in CUDA, this waits for the whole device.
cudaError_t release(Blocks& blocks, void* memory) {
  auto held = lock();
  if (auto block = blocks.extract(static_cast<char*>(memory))) {
    host_waits_for_all();
    munmap(memory, block.mapped());
  }
  return cudaSuccess;
}

bool contains(const Blocks& blocks, const void* address) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return false;
  auto [begin, bytes] = *std::prev(after);
  return address < begin + bytes;
}

}  // namespace

long allocated_bytes() {
  long total = 0;
  for (auto [begin, bytes] : on_device) total += bytes;
  return total;
}

bool holds_values(size_t bytes) { return bytes <= std::stoul(getenv("NULL_GPU_COMPUTES")); }

extern "C" {

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  size_t free, total;
  cudaMemGetInfo(&free, &total);
  return bytes > free ? cudaErrorMemoryAllocation : allocate(on_device, memory, bytes);
}

cudaError_t cudaFree(void* memory) { return release(on_device, memory); }

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return allocate(pinned, memory, bytes);
}

cudaError_t cudaFreeHost(void* memory) { return release(pinned, memory); }

bool null_is_pinned(const void* address) {
  auto held = lock();
  return contains(pinned, address);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  auto held = lock();
  *attributes = {};
  if (contains(pinned, address)) attributes->type = cudaMemoryTypeHost;
  if (contains(on_device, address)) attributes->type = cudaMemoryTypeDevice;
  return cudaGetDevice(&attributes->device);
}

// While an operator runs, its copies move nothing: Python gives it its values afterwards.
void null_set_in_operator(bool inside) { in_operator = inside; }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind direction,
                            cudaStream_t stream) {
  auto held = lock();
  launch_kernel(stream, "copy", "cudaMemcpyAsync", bytes);
  if (holds_values(bytes) && !in_operator) {
    memmove(to, from, bytes);
  } else if (direction == cudaMemcpyDeviceToHost) {
    memset(to, 0, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) {
  cudaMemcpyAsync(to, from, bytes, direction, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void*, int, size_t bytes, cudaStream_t stream) {
  auto held = lock();
  launch_kernel(stream, "copy", "cudaMemsetAsync", bytes);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace nullgpu
