// The locks, and the check of their order.
#include "shim/state/locks.h"

#include "shim/link/connection.h"
#include "shim/link/startup.h"
#include "wire/watch.h"

namespace kspy::shim {
namespace {

constexpr std::array kLockNames = {"CUPTI's lock", "the turn", "the cold section", "the conversation"};

// There is one of each for every Lock, but a turn's mutex is the timed one.
constinit thread_local std::array<std::uint16_t, kLockNames.size()> lock_depths{};
constinit std::array<std::mutex, kLockNames.size()> mutexes{};
constinit std::recursive_timed_mutex turn_mutex{};

// When the holder of the turn entered CUDA, or 0 if it is not in there.
std::atomic<std::int64_t> turn_blocked_since;

std::uint16_t& depth_of(Lock lock) { return lock_depths[static_cast<std::size_t>(lock)]; }
std::mutex& mutex_of(Lock lock) { return mutexes[static_cast<std::size_t>(lock)]; }

// Call this before waiting for the lock.
void check_order(Lock lock) {
  static std::atomic<bool> has_reported;
  const auto taken = static_cast<std::size_t>(lock);
  for (std::size_t later = taken + 1; later < lock_depths.size(); ++later) {
    if (lock_depths[later] == 0 || has_reported.exchange(true)) continue;
    const KeepErrno keep_errno;
    say(std::string("a thread takes ") + kLockNames[taken] + " while it holds " + kLockNames[later] +
        ", which could deadlock. This is a bug in kspy: please report it");
  }
}

}  // namespace

[[gnu::hot]] OrderedLock::OrderedLock(Lock lock) : lock_(lock) {
  if (depth_of(lock)++ > 0) return;
  check_order(lock);
  mutex_of(lock).lock();
}

[[gnu::hot]] OrderedLock::~OrderedLock() {
  if (--depth_of(lock_) == 0) mutex_of(lock_).unlock();
}

bool this_thread_holds(Lock lock) { return depth_of(lock) > 0; }

void reset_locks_in_child() {
  if (!mutex_of(Lock::kColdSection).try_lock()) ++torn_forks;
  for (std::mutex& mutex : mutexes) new (&mutex) std::mutex();
  new (&turn_mutex) std::recursive_timed_mutex();
  turn_blocked_since = 0;
}

// Waits for as long as the collector is serving the holder. A holder that is blocked in CUDA may be waiting
// for this very thread, so that wait has a limit.
Turn::Turn(const wire::RingWriter* ring) {
  if (ring == nullptr || !ring->collector().takes_turns) return;
  check_order(Lock::kTurn);
  lock_ = std::unique_lock(turn_mutex, std::defer_lock);
  while (!was_refused_ && !lock_.try_lock_for(std::chrono::milliseconds(50))) {
    const std::int64_t since = turn_blocked_since;
    was_refused_ = since != 0 && now_ns() - since > wire::stream_wait_limit(startup.patience);
  }
  if (lock_) ++depth_of(Lock::kTurn);
}

void Turn::end() {
  if (lock_) --depth_of(Lock::kTurn);
  lock_ = {};
}

std::int32_t Turn::blocking(FunctionRef<std::int32_t> call) const {
  if (!lock_) return call();
  const std::uint16_t depth = std::exchange(depth_of(Lock::kTurn), 0);
  // If the driver calls a hook, that hook's turn must leave the outer call's time alone.
  const std::int64_t outer = turn_blocked_since;
  if (outer == 0) turn_blocked_since = now_ns();
  const std::int32_t result = call();
  turn_blocked_since = outer;
  depth_of(Lock::kTurn) = depth;
  return result;
}

}  // namespace kspy::shim
