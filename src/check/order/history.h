// For each byte, the uses of it that later work may still race with.
#pragma once

#include <functional>

#include "check/order/footprint.h"
#include "check/order/ordering.h"
#include "record/findings.h"

namespace kspy::check {

// What the uses of one `work` record share.
struct Actor {
  record::Named named;
  std::optional<record::Site> replayed_by;
  Moment moment;
  std::uint64_t serial = 0;
  std::uint32_t branch = 0, place = 0;
  bool is_from_pageable = false, is_on_default_stream = false, is_on_host = false;
  bool is_obscured = false;  // Anything may precede it.
  bool is_pytorchs = false;
  mutable bool counts_as_checked = false;
};

struct PastUse {
  // In both, a later value says more, or races with more.
  enum class Access : std::uint8_t { kRead, kUnknown, kAtomic, kWrite };
  enum class Extent : std::uint8_t { kMaybe, kSome, kAll };

  std::shared_ptr<const Actor> actor;
  Footprint footprint;
  Access access = Access::kUnknown;
  Extent extent = Extent::kMaybe;
  std::uint64_t buffer_id = 0;
  ByteRange buffer;
  bool is_tensor = false;
  std::string name;
  bool is_inferred = false, is_doubted = false;
};

class History {
 public:
  using IsOrdered = std::function<bool(const Actor&)>;
  using Visit = std::function<void(const std::shared_ptr<const PastUse>&)>;

  explicit History(const Ordering& ordering) : ordering_(ordering) {}

  // First visits the earlier uses nearby that are not ordered before this one, some more than once.
  void add(const std::shared_ptr<const PastUse>& use, const IsOrdered& is_ordered, const Visit& visit);

  // Whether a use that was certain has been dropped for want of room since the last call.
  bool take_overflow() { return std::exchange(has_overflowed_, false); }

 private:
  using Uses = std::vector<std::shared_ptr<const PastUse>>;

  void make_room(Uses& uses, const IsOrdered& is_ordered);
  void sweep();

  const Ordering& ordering_;
  RangeMap<Uses> uses_;
  std::size_t sweep_at_ = 0;
  bool has_overflowed_ = false;
};

}  // namespace kspy::check
