// Tells since when the GPU has written no mark. One thread watches the marks while a slow reader of the log
// keeps another from reading the launches that they belong to.
#pragma once

#include <mutex>
#include <optional>

#include "wire/pinned.h"

namespace kspy::collect {

class Standstill {
 public:
  // May be called often, and looks a few times a second.
  void watch(wire::PinnedArea& area);
  void forget();

  // A monotonic time, if no mark has changed since watch() last looked.
  std::optional<std::int64_t> since_ns(const wire::PinnedArea& area) const;

 private:
  struct Sample {
    std::uint64_t sum = 0;
    std::int64_t since_ns = 0;
  };

  std::int64_t next_look_ns_ = 0;
  mutable std::mutex mutex_;
  std::optional<Sample> latest_;
};

}  // namespace kspy::collect
