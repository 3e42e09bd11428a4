// The record of what the host asks of the GPU, from which a step's figures are counted.
#include "gpu.h"

namespace nullgpu {
namespace {

auto& calls = *new std::vector<Call>;
bool recording = false;
thread_local long launches = 0;

}  // namespace

void note(const Call& call) {
  if (recording) calls.push_back(call);
}

Call call_on(const Stream* stream, const char* kind, const char* name) {
  return {kind, name, stream->number, stream->priority, stream->sms};
}

void launch_kernel(void* handle, const char* kind, const char* name, long bytes) {
  Stream* stream = stream_of(handle);
  launch(stream);
  ++launches;
  Call call = call_on(stream, kind, name);
  call.bytes = bytes;
  note(call);
}

extern "C" {

// How many kernels and copies this thread has launched.
long null_launches() { return launches; }

void null_start_recording() {
  auto held = lock();
  calls.clear();
  recording = true;
}

const Call* null_stop_recording(size_t* count) {
  auto held = lock();
  recording = false;
  *count = calls.size();
  return calls.data();
}

}  // extern "C"
}  // namespace nullgpu
