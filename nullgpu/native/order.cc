// Which work comes after which, by vector clocks, and the races that follow.
//
// Two accesses race if their bytes overlap, one of them writes, and neither a stream nor the host has
// waited for the first before the second is launched. So one run covers every order in which a real GPU
// might run the same launches.
#include <algorithm>
#include <utility>

#include "gpu.h"

namespace nullgpu {
namespace {

// These are never freed, because torch still calls CUDA while the process exits.
auto& mutex = *new std::mutex;
auto& streams = *new std::vector<Stream*>{new Stream};
auto& host = *new Clock;  // all that the host has waited for
auto& race = *new std::string;

void merge(Clock& into, const Clock& other) {
  for (auto [stream, launches] : other) into[stream] = std::max(into[stream], launches);
}

std::string describe(const Access& access, const std::string& where) {
  return access.what + (access.writes ? " writes on " : " reads on ") + where;
}

std::string name_of(const Stream* stream) { return "stream " + std::to_string(stream->number); }

// Keeps the first race between `later`, which comes after `known`, and any access that it does not.
void look_for_race(const Access& later, const std::string& where, Clock& known) {
  for (const Stream* other : streams) {
    for (auto earlier = other->accesses.rbegin(); earlier != other->accesses.rend(); ++earlier) {
      if (earlier->launch <= known[other]) break;
      bool overlap = earlier->begin < later.end && later.begin < earlier->end;
      if (overlap && (earlier->writes || later.writes) && race.empty()) {
        race = describe(later, where) + " without waiting for " + describe(*earlier, name_of(other));
      }
    }
  }
}

}  // namespace

std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex); }

Stream* new_stream(int priority, int sms) {
  streams.push_back(new Stream{static_cast<int>(streams.size()), priority, sms});
  return streams.back();
}

Stream* stream_of(void* handle) {
  bool is_default = reinterpret_cast<size_t>(handle) <= 2;  // CUDA has three names for it
  return is_default ? streams.front() : static_cast<Stream*>(handle);
}

void launch(Stream* stream) {
  merge(stream->clock, host);
  ++stream->clock[stream];
}

// Belongs to the stream's latest launch.
void access(Stream* stream, const void* begin, size_t bytes, bool writes, const char* what) {
  if (bytes == 0) return;
  auto first = static_cast<const char*>(begin);
  Access made{first, first + bytes, writes, stream->clock[stream], what};
  look_for_race(made, name_of(stream), stream->clock);
  stream->accesses.push_back(made);
}

void stream_waits(Stream* stream, const Clock& clock) { merge(stream->clock, clock); }

void host_waits(const Clock& clock) { merge(host, clock); }

void host_waits_for_all() {
  for (Stream* stream : streams) {
    merge(host, stream->clock);
    stream->accesses.clear();
  }
}

// Nothing ends until the host waits for it, which is the worst case for a host that runs ahead.
bool has_ended(const Clock& clock) {
  return std::all_of(clock.begin(), clock.end(),
                     [](auto entry) { return host[entry.first] >= entry.second; });
}

extern "C" {

void null_access(void* stream, const char* begin, size_t bytes, bool writes, const char* what) {
  auto held = lock();
  access(stream_of(stream), begin, bytes, writes, what);
}

// The host's own use of pinned memory, which a copy may have yet to fill or to read.
void null_host_access(const char* begin, size_t bytes, bool writes, const char* what) {
  auto held = lock();
  look_for_race({begin, begin + bytes, writes, 0, what}, "the host", host);
}

// The first race since the last call, or null.
const char* null_take_race() {
  auto held = lock();
  static thread_local std::string taken;
  taken = std::exchange(race, "");
  return taken.empty() ? nullptr : taken.c_str();
}

}  // extern "C"
}  // namespace nullgpu
