#include "collect/locate/standstill.h"

#include <algorithm>

namespace kspy::collect {
namespace {

// A look reads 5 MB.
constexpr std::int64_t kLookEvery = 200 * kMillisecond;

// Marks only grow, so any change shows in their sum.
std::uint64_t sum_of_marks(const wire::PinnedArea& area) {
  std::uint64_t sum = 0;
  for (const auto& mark : area.launch_marks) sum += mark.load(std::memory_order_relaxed);
  for (const auto& [begun, ended] : area.node_marks)
    sum += begun.load(std::memory_order_relaxed) + ended.load(std::memory_order_relaxed);
  return sum;
}

}  // namespace

void Standstill::watch(wire::PinnedArea& area) {
  if (now_ns() < next_look_ns_) return;
  const std::uint64_t sum = sum_of_marks(area);
  const std::int64_t now = now_ns();
  next_look_ns_ = now + kLookEvery;
  const std::lock_guard lock(mutex_);
  if (!latest_ || latest_->sum != sum) {
    latest_ = {sum, now};
  } else if (!std::ranges::all_of(area.launch_marks, wire::is_free_mark)) {
    // A fault leaves the same marks as a hang.
    area.ask_for_faults();
  }
}

void Standstill::forget() {
  const std::lock_guard lock(mutex_);
  latest_.reset();
}

std::optional<std::int64_t> Standstill::since_ns(const wire::PinnedArea& area) const {
  std::unique_lock lock(mutex_);
  const std::optional<Sample> latest = latest_;
  lock.unlock();
  return latest && latest->sum == sum_of_marks(area) ? std::optional(latest->since_ns) : std::nullopt;
}

}  // namespace kspy::collect
