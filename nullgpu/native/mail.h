// Messages between the processes of one NCCL communicator, as files in a folder that all of them share.
#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

namespace nullgpu {

struct Message {
  std::string header;   // the operation, its type and its size, on which both ends must agree
  std::string payload;  // empty if the buffer is too large to hold values
};

class Mailbox {
 public:
  Mailbox(std::string prefix, int rank) : prefix_(prefix), rank_(rank) {}

  void post(int peer, const Message& message);
  Message take(int peer);

  // Returns once the peers have taken all that was posted. So an operation ends only when all its
  // members have reached it, and launches that do not follow one global order hang.
  void flush();

  // Ends any wait with an exception. Another thread may call it.
  void abort() { aborted_ = true; }

  const std::string& prefix() const { return prefix_; }

 private:
  std::string path(int from, int to, long number) const;
  void await(const std::string& path, bool exists) const;

  std::string prefix_;
  int rank_;
  std::map<int, long> posted_, taken_;  // by peer
  std::vector<std::string> in_flight_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace nullgpu
