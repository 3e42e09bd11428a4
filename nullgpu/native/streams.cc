// Streams, events and green contexts. An event is a copy of its stream's clock.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <chrono>

#include "gpu.h"

struct CUevent_st {
  nullgpu::Clock clock;
  std::chrono::steady_clock::time_point recorded_at;
};

struct CUdevResourceDesc_st {
  int sms;
};

struct CUgreenCtx_st {
  int sms;
};

namespace nullgpu {
namespace {

thread_local bool keeps_up = false;

}  // namespace

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  auto held = lock();
  *stream = reinterpret_cast<cudaStream_t>(new_stream(priority, 0));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  auto held = lock();
  *priority = stream_of(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  auto held = lock();
  Stream* stream = stream_of(handle);
  launch(stream);
  *event = {stream->clock, std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  auto held = lock();
  stream_waits(stream_of(stream), event->clock);
  return cudaSuccess;
}

// While this is on, every event that this thread asks about has ended, and nothing else has.
void null_keep_up(bool on) { keeps_up = on; }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto held = lock();
  if (keeps_up) host_waits(event->clock);
  return has_ended(event->clock) ? cudaSuccess : cudaErrorNotReady;
}

// By the host's clock, as the null GPU has none.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  auto held = lock();
  if (!has_ended(start->clock) || !has_ended(end->clock)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded_at - start->recorded_at).count();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto held = lock();
  note({"host wait", "cudaEventSynchronize"});
  host_waits(event->clock);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  auto held = lock();
  note(call_on(stream_of(handle), "host wait", "cudaStreamSynchronize"));
  host_waits(stream_of(handle)->clock);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  auto held = lock();
  note({"host wait", "cudaDeviceSynchronize"});
  host_waits_for_all();
  return cudaSuccess;
}

// A green context is a share of the SMs. Its number of them passes through these calls to its streams.

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource* all, CUdevResourceType type) {
  int sms;
  cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  all->type = type;
  all->sm.smCount = sms;
  return CUDA_SUCCESS;
}

CUresult cuDevSmResourceSplitByCount(CUdevResource* share, unsigned* shares, const CUdevResource* all,
                                     CUdevResource*, unsigned, unsigned sms) {
  *share = *all;
  share->sm.smCount = sms;
  *shares = 1;
  return CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* description, CUdevResource* share, unsigned) {
  *description = new CUdevResourceDesc_st{static_cast<int>(share->sm.smCount)};
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUgreenCtx* context, CUdevResourceDesc description, CUdevice, unsigned) {
  *context = new CUgreenCtx_st{description->sms};
  return CUDA_SUCCESS;
}

CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx) { return cuCtxGetCurrent(context); }

CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx context, unsigned, int priority) {
  auto held = lock();
  *stream = reinterpret_cast<CUstream>(new_stream(priority, context->sms));
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace nullgpu
