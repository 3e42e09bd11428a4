// How NCCL's communicators are made and ended.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <stdexcept>

#include "communicator.h"
#include "gpu.h"

namespace nullgpu {
namespace {

auto& last_error = *new std::string;
int made = 0;

// What each rank says, by rank.
std::vector<std::string> tell_all(ncclComm& communicator, const std::string& own) {
  std::vector<std::string> all;
  for (int peer = 0; peer < communicator.size; ++peer) communicator.mailbox.post(peer, {own});
  for (int peer = 0; peer < communicator.size; ++peer) {
    all.push_back(communicator.mailbox.take(peer).header);
  }
  communicator.mailbox.flush();
  return all;
}

ncclComm* new_communicator(const std::string& prefix, int rank, int size, const ncclConfig_t* config) {
  auto held = lock();
  int max_blocks = config ? std::max(config->maxCTAs, 0) : 0;
  auto* communicator = new ncclComm{++made, rank, size, max_blocks, Mailbox(prefix, rank)};
  note({"connect", "ncclCommInit", 0, 0, max_blocks, communicator->number, allocated_bytes()});
  return communicator;
}

// NCCL knows a GPU by its host and its place on the bus, and lets NCCL_HOSTID name the host.
void check_one_rank_for_each_gpu(ncclComm& communicator) {
  const char* host = getenv("NCCL_HOSTID");
  auto gpus = tell_all(communicator, std::to_string(physical_gpu()) + " of " + (host ? host : ""));
  if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) {
    throw std::runtime_error("Duplicate GPU detected: two ranks are on the same CUDA device.");
  }
}

}  // namespace

ncclResult_t reporting_errors(const std::function<void()>& work) {
  try {
    work();
    return ncclSuccess;
  } catch (const std::exception& error) {
    last_error = error.what();
    return ncclInvalidUsage;
  }
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "refused by the null GPU's NCCL"; }

const char* ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> given = 0;
  snprintf(id->internal, sizeof id->internal, "%d-%d", getpid(), given++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  std::string prefix = std::string(getenv("NULL_GPU_MAIL")) + "/" + id.internal;
  *communicator = new_communicator(prefix, rank, size, config);
  return reporting_errors([&] { check_one_rank_for_each_gpu(**communicator); });
}

// Ranks that give the same colour form a new communicator, in the order of their keys.
ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return reporting_errors([&] {
    auto colours = tell_all(*parent, std::to_string(colour));
    auto keys = tell_all(*parent, std::to_string(key));
    int size = 0, rank = 0;
    for (int peer = 0; peer < parent->size; ++peer) {
      if (stoi(colours[peer]) != colour) continue;
      ++size;
      if (std::pair(stoi(keys[peer]), peer) < std::pair(key, parent->rank)) ++rank;
    }
    std::string prefix = parent->mailbox.prefix() + "." + std::to_string(parent->splits++) + "." +
                         std::to_string(colour);
    *child = colour == NCCL_SPLIT_NOCOLOR ? nullptr : new_communicator(prefix, rank, size, config);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  auto held = lock();
  note({"disconnect", "ncclCommDestroy", 0, 0, 0, communicator->number});
  communicator->mailbox.abort();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) { return ncclCommDestroy(communicator); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t communicator, int* size) {
  *size = communicator->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return ncclSuccess;
}

}  // extern "C"
}  // namespace nullgpu
