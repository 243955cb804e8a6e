// The library's half of a watched call: it waits and reads as the collector orders. See wire/watch.h.
#pragma once

#include <cuda.h>

#include <atomic>

#include "wire/ring_writer.h"
#include "wire/watch.h"

namespace kspy::shim {

// Under --hash and --capture, keeps other threads from changing or freeing memory. It may be nested.
class Turn {
 public:
  explicit Turn(const wire::RingWriter* ring)
      : turns_(ring != nullptr && ring->beacon().takes_turns ? std::unique_lock(ring->turns()) : Lock()) {}

  void end() { turns_ = {}; }

 private:
  using Lock = std::unique_lock<std::recursive_mutex>;

  Lock turns_;
};

class Watch {
 public:
  Watch(wire::RingWriter& ring, std::uint64_t position, CUstream stream, std::atomic<bool>* is_never_watched)
      : ring_(ring), position_(position), stream_(stream), is_never_watched_(is_never_watched) {}

  template <typename Real>
  auto around(Real real) {
    // A product's turn would only repeat those of its kernels.
    Turn turn(position_ != wire::kWatchedGemm ? &ring_ : nullptr);
    const bool is_followed = begin();
    // The call may block on a busy stream, which may be waiting for another thread's call.
    if (!is_followed) turn.end();
    const auto result = real();
    if (is_followed) step(wire::Moment::kEnd, static_cast<std::int32_t>(result));
    return result;
  }

 private:
  bool begin();
  wire::Action step(wire::Moment moment, std::int32_t status);
  wire::Action converse(wire::Moment moment, std::int32_t status);
  std::int32_t serve(const wire::Order& order, wire::Bytes details) const;
  std::int32_t wait_for_stream() const;

  wire::RingWriter& ring_;
  std::uint64_t position_;
  CUstream stream_;
  std::atomic<bool>* is_never_watched_;
};

}  // namespace kspy::shim
