// The part of a ring's file that the GPU writes too. The collector can read it while the process hangs, and
// after it has been killed.
#pragma once

#include <atomic>

#include "base/system.h"
#include "wire/scan.h"

namespace kspy::wire {

// A launch's mark is its position in the ring, with one of these in the low bits.
enum class Progress : std::uint8_t {
  kWaiting = 1,  // Its stream has not reached it.
  kNext,         // It begins as soon as its thread's earlier launches on that stream have ended.
  kBegun,
  kEnded,
};

constexpr std::uint64_t kProgressBits = 7;
constexpr std::uint64_t mark_of(std::uint64_t position, Progress progress) {
  return position | static_cast<std::uint8_t>(progress);
}

constexpr bool is_free_mark(std::uint64_t mark) {
  return mark == 0 || (mark & kProgressBits) == static_cast<std::uint8_t>(Progress::kEnded);
}

// Of all executable graphs together. Each takes whole groups.
constexpr std::uint32_t kMaxProbedKernels = 1U << 18;
constexpr std::uint32_t kKernelsInGroup = 16;

struct PinnedArea {
  // One for each cell of the ring. A launch takes its mark only if the last owner has ended. So an earlier
  // position than its own means that it has no mark, and a later one that it has ended.
  std::array<std::atomic<std::uint64_t>, std::size_t{1} << 17> launch_marks;

  // Each has the position of the latest replay that came that far.
  struct NodeMarks {
    std::atomic<std::uint64_t> begun, ended;
  };
  std::array<NodeMarks, kMaxProbedKernels> node_marks;

  // Under --check-bounds, the Call::ticks of the latest launch or copy that has ended, for each thread and
  // stream.
  std::array<std::atomic<std::uint64_t>, std::size_t{1} << 14> lane_marks;

  std::atomic<std::uint32_t> questions;  // Futex: wakes the thread of shim/probes/faults.h.

  // The collector shares it out among ScanJobs.
  alignas(4096) std::array<std::byte, std::size_t{8} << 20> scans;

  void ask_for_faults() {
    ++questions;
    futex_wake(questions);
  }

  std::atomic<std::uint64_t>& mark_at(std::uint64_t position) {
    return launch_marks[position / 64 % launch_marks.size()];
  }

  std::atomic<std::uint64_t>& lane_mark(std::uint64_t stream, std::uint32_t tid) {
    return lane_marks[(stream * 1021 + tid) % lane_marks.size()];
  }
};

// Whether an executable graph has kspy's nodes around its kernels, or else why not.
enum class Probing : std::uint8_t {
  kNotAsked,
  kProbed,
  kCannotChange,  // It allocates memory, or the GPU may launch or update it.
  kNoRoom,
  kFailed,
};

}  // namespace kspy::wire
