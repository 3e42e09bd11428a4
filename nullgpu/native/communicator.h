// An NCCL communicator, as communicators.cc makes it and collectives.cc uses it.
#pragma once

#include <nccl.h>

#include <functional>

#include "mail.h"

struct ncclComm {
  int number;  // in this process, from 1
  int rank;
  int size;
  int max_blocks;  // the most SMs that its kernels may take, or 0 for any number
  nullgpu::Mailbox mailbox;
  int splits = 0;
};

namespace nullgpu {

// Runs `work`, and turns its exception into NCCL's kind of error.
ncclResult_t reporting_errors(const std::function<void()>& work);

}  // namespace nullgpu
