#include "mail.h"

#include <chrono>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

namespace nullgpu {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

std::string Mailbox::path(int from, int to, long number) const {
  std::ostringstream name;
  name << prefix_ << " from " << from << " to " << to << " number " << number;
  return name.str();
}

void Mailbox::await(const std::string& path, bool exists) const {
  for (auto pause = 50us; fs::exists(path) != exists; pause = std::min(2 * pause, 2000us)) {
    if (aborted_) throw std::runtime_error("The communicator was aborted.");
    std::this_thread::sleep_for(pause);
  }
}

void Mailbox::post(int peer, const Message& message) {
  std::string name = path(rank_, peer, posted_[peer]++);
  std::ofstream(name + " draft", std::ios::binary) << message.header << '\n' << message.payload;
  fs::rename(name + " draft", name);
  in_flight_.push_back(name);
}

Message Mailbox::take(int peer) {
  std::string name = path(peer, rank_, taken_[peer]++);
  await(name, true);
  std::ifstream file(name, std::ios::binary);
  Message message;
  getline(file, message.header);
  message.payload.resize(fs::file_size(name) - message.header.size() - 1);
  file.read(message.payload.data(), message.payload.size());
  fs::remove(name);
  return message;
}

void Mailbox::flush() {
  for (const std::string& name : in_flight_) await(name, false);
  in_flight_.clear();
}

}  // namespace nullgpu
