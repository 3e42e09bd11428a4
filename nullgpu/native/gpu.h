// The state of one process's null GPU, which the stand-ins for CUDA and NCCL share.
#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace nullgpu {

// A vector clock: for each stream, how many of its launches are known to have ended.
struct Stream;
using Clock = std::map<const Stream*, long>;

struct Access {
  const char* begin;
  const char* end;
  bool writes;
  long launch;  // the number, on its stream, of the launch that made it
  std::string what;
};

struct Stream {
  int number = 0;  // 0 is the default stream
  int priority = 0;
  int sms = 0;                   // those of its green context, or 0 for all
  Clock clock;                   // all that its next launch comes after
  std::vector<Access> accesses;  // since the host last waited for the whole device
};

// One thing that the host asked of the GPU. `Call` in library.py has the same fields.
struct Call {
  const char* kind;
  const char* name;
  int stream = 0;
  int priority = 0;
  int sms = 0;
  int communicator = 0;
  long bytes = 0;
};

// Every function below is called with this held. NCCL's watchdog has a thread of its own.
std::unique_lock<std::mutex> lock();

// order.cc
Stream* new_stream(int priority, int sms);
Stream* stream_of(void* handle);
void launch(Stream* stream);
void access(Stream* stream, const void* begin, size_t bytes, bool writes, const char* what);
void stream_waits(Stream* stream, const Clock& clock);
void host_waits(const Clock& clock);
void host_waits_for_all();
bool has_ended(const Clock& clock);

// calls.cc
void note(const Call& call);
Call call_on(const Stream* stream, const char* kind, const char* name);
void launch_kernel(void* stream, const char* kind, const char* name, long bytes = 0);

// devices.cc
int physical_gpu();  // the current device's number on its host, whatever CUDA_VISIBLE_DEVICES says

// memory.cc
long allocated_bytes();
bool holds_values(size_t bytes);  // whether a buffer is small enough to be really copied

}  // namespace nullgpu
