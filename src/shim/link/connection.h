// The process's link to its collector, from its first use of CUDA to its exit.
#pragma once

#include "shim/link/startup.h"
#include "shim/state/locks.h"

namespace kspy::shim {

namespace detail {
// These lie together, because every launch reads them all and pays for each cache line.
struct alignas(16) HotState {
  std::atomic<wire::RingWriter*> ring;
  std::atomic<bool> has_launch_callback;
  std::atomic<bool> has_origins;
  std::atomic<bool> expects_captures;
};
inline HotState hot;
[[gnu::cold]] wire::RingWriter* connect_or_give_up();
}  // namespace detail

inline bool has_launch_callback() { return detail::hot.has_launch_callback.load(std::memory_order_relaxed); }

// False until there is something to say about who launches: a stack, an operator or a range.
inline bool has_origins() { return detail::hot.has_origins.load(std::memory_order_relaxed); }
inline void expect_origins() {
  if (!has_origins()) detail::hot.has_origins = true;
}

// Until a graph capture is expected, no stream is asked whether one is under way on it.
inline bool expects_captures() { return detail::hot.expects_captures.load(std::memory_order_relaxed); }
inline void expect_captures() { detail::hot.expects_captures = true; }

// Never connects, for hooks whose call does not show that the program uses CUDA.
inline wire::RingWriter* connected_ring() {
  wire::RingWriter* ring = detail::hot.ring.load(std::memory_order_acquire);
  return ring != nullptr && ring->is_open() ? ring : nullptr;
}

// Connects on first use. Null when the process is not being traced, or no longer is.
inline wire::RingWriter* active_ring() {
  wire::RingWriter* ring = connected_ring();
  return ring != nullptr ? ring : detail::connect_or_give_up();
}

// Calls `handler` with the ring, if the real call has succeeded and the process is being traced.
inline CUresult if_succeeded(CUresult result, DefaultStream null_means, const auto& handler) {
  const KeepErrno keep_errno;
  if (wire::RingWriter* ring = result == CUDA_SUCCESS ? active_ring() : nullptr)
    handler(Succeeded{*ring, null_means});
  return result;
}

// Call between reserving a launch's slot and making the launch. If another thread is ending the
// process and the log may have been closed, this waits for that end, so that nothing runs unrecorded.
inline void yield_to_exit() {
  if (detail::hot.ring.load() == nullptr) detail::connect_or_give_up();
}

// For launches that got no slot. The log counts them as lost if the collector has stopped answering.
[[gnu::cold]] void count_missed(std::uint64_t launches);

// Changes with each fork. What was told to the parent's collector must be told again.
std::uint32_t connection_number();

// Says that kernels may run unseen, in a `blind_spot` record and on stderr. If nothing was recorded, the
// closing line gives this message as the cause. The call counts as a use of CUDA, so it connects. A repeat
// does nothing.
void report_blind_spot(std::string_view kind, std::string_view message);

// Says that records will lack some detail, in a `notice` record and on stderr, once the process uses CUDA.
void report_notice(std::string_view kind, std::string_view message);

// Reports a blind spot for launches through this function, once the process uses CUDA.
void report_untraced(std::string_view function);

void disconnect_in_child();
void disconnect_at_exit();

// Both stay valid for the life of the process.
struct Link {
  wire::RingControl* control = nullptr;  // Set even if the collector took the ring and never answered.
  wire::RingWriter* writer = nullptr;
};

// If the link has no writer, the process runs untraced, and it or the collector has said why.
[[gnu::noinline]] Link shake_hands(const ColdSection& cold);

}  // namespace kspy::shim
