// Under --hash and --capture, keeps other threads from changing or freeing memory while it is being looked
// at.
#pragma once

#include "wire/ring_writer.h"
#include "wire/watch.h"

namespace kspy::shim {

// It may be nested.
class Turn {
 public:
  // Waits for as long as the holder is being served. If the holder is blocked in CUDA instead, it may be
  // waiting for this very thread, so that wait has a limit.
  explicit Turn(const wire::RingWriter* ring) {
    if (ring == nullptr || !ring->beacon().takes_turns) return;
    turns_ = &ring->turns();
    lock_ = Lock(turns_->mutex, std::defer_lock);
    while (!lock_.try_lock_for(std::chrono::milliseconds(50))) {
      const std::int64_t since = turns_->blocked_since;
      if (since != 0 && wire::now_ns() - since > wire::kWaitLimit) return;
    }
  }

  bool was_refused() const { return turns_ != nullptr && !lock_; }
  void end() { lock_ = {}; }

  template <typename Call>
  auto blocking(Call call) const {
    if (lock_) turns_->blocked_since = wire::now_ns();
    const auto result = call();
    if (lock_) turns_->blocked_since = 0;
    return result;
  }

 private:
  using Lock = std::unique_lock<std::recursive_timed_mutex>;

  wire::RingWriter::Turns* turns_ = nullptr;
  Lock lock_;
};

}  // namespace kspy::shim
