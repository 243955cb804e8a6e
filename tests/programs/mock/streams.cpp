// Work runs as it is queued, unless a kernel that does not end, or a wait, holds its stream up.
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>

#include "mock.h"

namespace {

std::mutex queue_mutex;
auto& held_streams = *new std::map<const Stream*, std::deque<Work>>();
std::atomic<bool> is_any_held, is_fault_known;

// A null stream stands for all.
bool is_busy(const Stream* stream) {
  if (!is_any_held) return false;
  const std::lock_guard lock(queue_mutex);
  for (auto& [each, queue] : held_streams) {
    while (kernel_fault == 0 && !queue.empty() && queue.front()()) queue.pop_front();
  }
  std::erase_if(held_streams, [](const auto& each) { return each.second.empty(); });
  is_any_held = !held_streams.empty();
  return stream != nullptr ? held_streams.contains(stream) : is_any_held.load();
}

}  // namespace

bool is_held_up(const Stream& stream) { return is_busy(&stream); }

void enqueue(const Stream& stream, Work work) {
  if (!is_busy(&stream) && work()) return;
  const std::lock_guard lock(queue_mutex);
  held_streams[&stream].push_back(std::move(work));
  is_any_held = true;
}

Result query(const Stream* stream) {
  const bool is_ready = !is_busy(stream);
  if (kernel_fault != 0) is_fault_known = true;
  return kernel_fault != 0 || is_ready ? kernel_fault : kNotReady;
}

Result synchronize(const Stream* stream) {
  while (query(stream) == kNotReady) usleep(1000);
  return kernel_fault;
}

Result known_fault() { return is_fault_known ? kernel_fault : 0; }

void reset_streams() {
  const std::lock_guard lock(queue_mutex);
  held_streams.clear();
  kernel_fault = 0;
  is_fault_known = false;
}

extern "C" {

// The driver learns of a fault by itself, after a while. From then on it refuses launches.
void mock_notice_fault() { query(nullptr); }

// An event stands for all streams.
Result cuEventQuery() { return query(nullptr); }
Result cuEventSynchronize() { return synchronize(nullptr); }

Result cuStreamWaitValue32_v2(Stream* stream, const volatile unsigned* address, unsigned least) {
  return enqueue(stream_of(stream), [=] { return *address >= least; }), 0;
}
}
