// The one way back: to a thread of the traced process that is waiting for the collector.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "wire/events.h"
#include "wire/watch.h"

namespace kspy::collect {

// By default nobody is waiting, as when events are read after the process has gone.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void reply(std::uint32_t /*request*/, std::optional<wire::Bytes> /*answer*/) {}

  // Replies with an order, and its details behind it.
  void order(std::uint32_t request, const wire::Order& what, wire::Bytes details = {}) {
    std::vector<std::byte> message(wire::bytes_of(what).begin(), wire::bytes_of(what).end());
    message.insert(message.end(), details.begin(), details.end());
    reply(request, message);
  }

  // Gives such an order, takes at most wire::kBulkBytes in answer, and returns the
  // CUresult. Nothing if the thread has gone.
  virtual std::optional<std::int32_t> command(std::uint32_t /*request*/, const wire::Order& /*order*/,
                                              wire::Bytes /*details*/, std::span<std::byte> /*answer*/) {
    return std::nullopt;
  }

  // Where the GPU leaves its marks and tallies. Null unless an option needs it. It outlasts the process.
  virtual wire::PinnedArea* pinned() const { return nullptr; }

  // Under --locate and --sync, the monotonic time at which the process was last seen to live.
  virtual std::int64_t seen_alive_ns() const { return 0; }
  // Under --locate, the monotonic time since which no mark has changed, if another thread has seen that.
  virtual std::optional<std::int64_t> marks_still_since_ns() const { return std::nullopt; }
};

}  // namespace kspy::collect
