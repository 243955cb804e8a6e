// The conversation around a watched call. The thread says where it is and waits. The collector
// replies with any number of reads, and then with what to do next. The library holds no policy.
//
//   kBegin -> kWait -> (the thread waits for the stream) -> kReadyBefore -> reads, kFollow
//   (the real call)
//   kEnd   -> kWait -> (the thread waits for the stream) -> kReadyAfter  -> reads, kProceed
//
// A free asks whether scans are in its way, until the answer is no longer kWait:
//
//   kFree  -> kWait -> kFree -> ... -> kRevoke for each, if the thread's patience is over -> kProceed
//
// To look inside a graph's replay, the collector gives the thread its nodes at kReadyBefore, and then says
// kRunPart as often as it likes. Each leads to kBetweenParts. The remaining parts replace the real call.
#pragma once

#include "base/ranges.h"
#include "wire/events.h"
#include "wire/settings.h"

namespace kspy::wire {

// A kernel that waits for its host, or for another GPU, must not hang the program.
constexpr std::int64_t kWaitLimit = 10 * kSecond;

// For the program's own kernels. A patience beyond the default says that those are long.
constexpr std::int64_t stream_wait_limit(std::int64_t patience) {
  return patience > kDefaultPatience ? patience : kWaitLimit;
}

// In the place of a slot's position, for the GEMM that the thread announced last.
constexpr std::uint64_t kWatchedGemm = ~std::uint64_t{0};

// Likewise for a copy or a memset, whose event comes between kReadyBefore and kEnd.
constexpr std::uint64_t kWatchedTransfer = kWatchedGemm - 1;

// In the place of a CUresult.
constexpr std::int32_t kWaitTimedOut = -1;
constexpr std::int32_t kStreamIsCapturing = -2;
constexpr std::int32_t kNoTurn = -3;    // At kBegin: another thread's watched call has not returned.
constexpr std::int32_t kNotSplit = -4;  // At kBetweenParts: none has run, and the real call will be made.

enum class Moment : std::uint8_t { kBegin, kReadyBefore, kBetweenParts, kEnd, kReadyAfter, kFree };

struct WatchEvent {
  std::uint64_t position;
  std::uint32_t request;  // Each read takes the next number.
  std::uint32_t tid;
  std::int32_t status;  // Of the wait, or at kEnd of the call.
  Moment moment;
  std::uint64_t stream = kUnknownStream;  // Of a free that is ordered in one.
};

enum class Action : std::uint8_t {
  kProceed,
  kNeverAsk,          // Proceed, and do so for every later launch of this kernel, or of this graph as it is.
  kNeverAskInLayer,   // The same for launches from this layer.
  kNeverAskInRanges,  // And for those in these ranges, and in or outside a GEMM.
  kFollow,            // Proceed, and report the call's end.
  kWait,
  kRunPart,
  // These four are answered in the ring's bulk area.
  kRead,
  kHash,  // ByteRanges follow. For each, the answer has a word for "can be read" and a hash of each page.
  // Asks about the function at `address`, and the variables whose names follow. The answer is
  // FunctionAttributes, and a ByteRange for each variable.
  kInspect,
  kLocate,        // The answer is the Location of `address`.
  kRevoke,        // Tells the GPU that the ScanJob at offset `address` is revoked. It has no answer.
  kAddNode,       // A PartNode follows.
  kStopDebugger,  // And then wait. The Order is followed by the kernel's symbol, with its NUL.
};

constexpr std::uint64_t kPageBytes = 65536;
constexpr std::uint64_t kMaxHashedBytes = std::uint64_t{16} << 30;  // In one range.
constexpr std::uint64_t kMaxRegionBytes = std::uint64_t{1} << 40;

constexpr std::uint64_t pages_in(std::uint64_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes; }

using FunctionAttributes = std::array<int, 16>;  // By CUfunction_attribute.

// What the driver says of an address.
struct Location {
  std::uint8_t is_readable = 0;  // By the thread's GPU.
  std::uint8_t is_managed = 0;
};

// It is followed by the numbers of the earlier nodes that it depends on, in 32 bits each. A kernel then has
// its LaunchAttributes, each parameter's offset in 32 bits, and their bytes.
struct PartNode {
  std::uint64_t function = 0;  // 0 for a copy, a memset or an empty node.
  Shape shape{};
  Transfer transfer;
  std::uint32_t dependency_count = 0;
  std::uint32_t attribute_count = 0;
  std::uint32_t param_count = 0;
  bool starts_part = false;
};

constexpr std::uint32_t kNoScanJob = ~0U;

// As Order::unwatched_until, it also says that no later launch needs its stack, its operator or its tensors.
constexpr std::uint64_t kForGood = UINT64_MAX;

// As Order::observed_launches: for what may follow something new, and all.
constexpr std::uint32_t kLaunchesAfterNews = 2000, kAllLaunches = UINT32_MAX;

struct Order {
  Action action = Action::kProceed;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  // With any reply before a launch or a graph's replay: where in the pinned area's `scans` its ScanJob is.
  // The job then always comes to a final state, unless the GPU fails or hangs.
  std::uint32_t scan_job = kNoScanJob;
  // Launches need not ask while their cells, one for each kernel, end within this position of the ring.
  std::uint64_t unwatched_until = 0;
  // At a launch's kBegin: ATen's operators may rest once at least this many launches have not asked.
  std::uint32_t observed_launches = kAllLaunches;
};

}  // namespace kspy::wire
